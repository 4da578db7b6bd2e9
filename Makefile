# Without golangci-lint on the PATH, Go builds it.
GOLANGCI_LINT ?= $(or $(shell command -v golangci-lint),go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2)
APIDIFF ?= go run golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f

# The packages whose goroutines share memory.
CONCURRENT := . ./internal/examples ./internal/cluster/... ./runtime ./runtime/nccl $(addprefix ./runtime/internal/,host cuda checkpoint)

BENCHMARKED = $(sort $(dir $(shell grep -rl --include='*_test.go' '^func Benchmark' .)))

.PHONY: api build dist wheel test race demo lint bench bench-gpu bin/bench

build:
	CGO_ENABLED=0 go build -o bin/lockstep ./cmd/lockstep

# GOOS and GOARCH choose another machine.
DIST = lockstep-$(shell go env GOOS)-$(shell go env GOARCH)

dist:
	CGO_ENABLED=0 go build -trimpath -o bin/$(DIST)/ ./cmd/lockstep
	cp LICENSE bin/$(DIST)/
	tar -czf bin/$(DIST).tar.gz -C bin $(DIST)

# A Python wheel that holds the binary, for pip to install. GOOS and GOARCH apply here too.
wheel: dist
	GOOS= GOARCH= go run ./packaging bin/$(DIST)/lockstep bin

test:
	go test ./...

# The race detector needs a C compiler. -short leaves out a few heavy tests whose goroutines others cover.
race:
	go test -race -short $(CONCURRENT)

demo: build
	bin/lockstep estimate --model llama-3.1-8b --mesh fsdp=8,tp=8 --batch 8 --seq 8192
	@echo
	bin/lockstep train --model tiny --mesh fsdp=2,tp=2 --device cpu --batch 8 --seq 64 --steps 100 --lr 2e-3 \
		--data "$$(go env GOROOT)/src/testdata/Isaac.Newton-Opticks.txt"

lint:
	go vet ./...
	$(GOLANGCI_LINT) run ./...

# Compares the exported API with that of each release. apidiff exits with 0 whatever it finds.
api:
	@for stored in internal/compat/testdata/releases/*/; do \
		report=$$(CGO_ENABLED=0 $(APIDIFF) -m -incompatible $${stored}api.zip $$(go list -m) 2>&1) || { echo "$$report"; exit 1; }; \
		if echo "$$report" | grep '^- '; then echo "The API of $$stored is broken."; exit 1; fi; \
	done

# PYTHON names the interpreter of the peers, and BENCHFLAGS passes flags, such as -only gpt2-4x512.
bench: build bin/bench
	bin/bench $(BENCHFLAGS)
	CUDA_VISIBLE_DEVICES= go test -p 1 -run '^$$' -bench . -benchmem $(BENCHMARKED)

bench-gpu: build bin/bench
	bin/bench -gpu $(BENCHFLAGS)

bin/bench:
	CGO_ENABLED=0 go build -o $@ ./bench

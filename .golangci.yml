version: "2"
run:
  allow-parallel-runners: true
linters:
  enable: [errorlint, misspell, unconvert, unparam, wastedassign]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0

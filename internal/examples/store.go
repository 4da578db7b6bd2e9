package examples

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"
)

// A store is a temporary file that holds the records of Parquet's examples, since Parquet cannot give one row
// without decoding many.
//
// The processes of a machine share the store of large data, so that only one of them scans it. That one holds an
// exclusive lock while it scans, appends the parts, and notes in the header where they start. Every user then holds a
// shared lock, and the last removes the file. A store that nobody has locked is never trusted.
type store struct {
	*os.File
	shared bool
	end    atomic.Int64
}

const (
	storeVersion = 1
	headerBytes  = 8
	// stalledScan is how long another process's scan may show no progress before this one does without it.
	stalledScan = time.Minute
	lockPolling = 20 * time.Millisecond
)

// leastSharedBytes is the size of data that takes long enough to scan for sharing to pay.
var leastSharedBytes int64 = 16 << 20

// errUnshared has the process scan the data by itself, which gives the same result and only takes longer.
var errUnshared = errors.New("the scan cannot be shared")

// index scans the files, unless another process has done so.
func (s *Set) index() ([]*part, error) {
	parts, err := s.sharedIndex()
	if !errors.Is(err, errUnshared) {
		return parts, err
	}
	if s.store != nil {
		_ = s.store.close() // nothing in it is needed
		s.store = nil
	}
	if slices.ContainsFunc(s.files, (*file).isParquet) {
		records, err := os.CreateTemp("", "lockstep-examples-")
		if err != nil {
			return nil, err
		}
		_ = os.Remove(records.Name()) // The open file lives on, and ends with the process however that ends.
		s.store = &store{File: records}
	}
	return s.scan()
}

func (s *Set) sharedIndex() ([]*part, error) {
	name, bytes := s.identity()
	if bytes < leastSharedBytes {
		return nil, errUnshared
	}
	folder, err := privateFolder()
	if err != nil {
		return nil, errUnshared
	}
	removeAbandoned(folder, name)
	opened, err := os.OpenFile(filepath.Join(folder, name), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, errUnshared
	}
	s.store = &store{File: opened, shared: true}
	for began := time.Now(); ; time.Sleep(lockPolling) {
		alone, err := tryLock(opened, exclusiveLock)
		if err != nil {
			return nil, errUnshared
		}
		if alone {
			if err := s.fillStore(); err != nil {
				return nil, err
			}
		}
		if ready, _ := tryLock(opened, sharedLock); ready {
			return s.store.readParts()
		}
		if info, err := opened.Stat(); err != nil || min(time.Since(began), time.Since(info.ModTime())) > stalledScan {
			return nil, errUnshared
		}
	}
}

// identity names all that the scan depends on, and gives the size of the files.
func (s *Set) identity() (name string, bytes int64) {
	host, _ := os.Hostname() // It only keeps machines that share TMPDIR from waiting for one another.
	hash := sha256.New()
	fmt.Fprintln(hash, storeVersion, host, s.vocab, s.seq)
	for _, f := range s.files {
		fmt.Fprintln(hash, fileIdentity(f.info), f.info.Size(), f.info.ModTime().UnixNano(), f.isParquet())
		bytes += f.info.Size()
	}
	return fmt.Sprintf("%.16x", hash.Sum(nil)), bytes
}

// removeAbandoned removes the stores of jobs that were killed.
func removeAbandoned(folder, except string) {
	entries, _ := os.ReadDir(folder)
	for _, e := range entries {
		if e.Name() == except {
			continue
		}
		if opened, err := os.OpenFile(filepath.Join(folder, e.Name()), os.O_RDWR, 0); err == nil {
			_ = (&store{File: opened, shared: true}).close() // what stays only takes up room
		}
	}
}

func (s *Set) fillStore() error {
	if s.store.Truncate(0) != nil {
		return errUnshared
	}
	s.store.end.Store(headerBytes)
	parts, err := s.scan()
	if err != nil {
		return err
	}
	if s.store.writeParts(parts) != nil {
		return errUnshared
	}
	return nil
}

// append writes records, and returns their offset. It is safe for concurrent use.
func (s *store) append(records []byte) (int64, error) {
	offset := s.end.Add(int64(len(records))) - int64(len(records))
	_, err := s.WriteAt(records, offset)
	return offset, err
}

// showProgress tells the processes that wait for this one's scan that it goes on.
func (s *store) showProgress() {
	if s != nil && s.shared {
		_, _ = s.WriteAt(make([]byte, headerBytes), 0) // writeParts finds out whether the file can be written
	}
}

func (s *store) writeParts(parts []*part) error {
	w := bufio.NewWriter(io.NewOffsetWriter(s, s.end.Load()))
	encoder := gob.NewEncoder(w)
	for i, p := range parts {
		if err := encoder.Encode(p); err != nil {
			return err
		}
		parts[i] = nil // This process reads them back like any other, and should not hold them twice.
	}
	if err := w.Flush(); err != nil {
		return err
	}
	_, err := s.WriteAt(binary.LittleEndian.AppendUint64(nil, uint64(s.end.Load())), 0)
	return err
}

// readParts finds none if the process that scanned has failed.
func (s *store) readParts() (parts []*part, err error) {
	var start int64
	if binary.Read(io.NewSectionReader(s, 0, headerBytes), binary.LittleEndian, &start) != nil || start < headerBytes {
		return nil, errUnshared
	}
	decoder := gob.NewDecoder(io.NewSectionReader(s, start, math.MaxInt64-start))
	for {
		p := new(part)
		switch err := decoder.Decode(p); {
		case errors.Is(err, io.EOF):
			return parts, nil
		case err != nil:
			return nil, errUnshared
		}
		parts = append(parts, p)
	}
}

func (s *store) close() error {
	if s.shared {
		if last, _ := tryLock(s.File, exclusiveLock); last {
			_ = os.Remove(s.Name()) // A later job removes what is left.
		}
	}
	return s.Close()
}

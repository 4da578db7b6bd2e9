package rendezvous

import "sync"

type store struct {
	mu      sync.Mutex
	values  map[string][]byte
	changed chan struct{} // closed and replaced whenever a value is stored
}

func newStore() *store {
	return &store{values: map[string][]byte{}, changed: make(chan struct{})}
}

func (s *store) set(key string, value []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.put(key, value)
}

// restore puts a taken value back, unless a newer one has been set.
func (s *store) restore(key string, value []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, exists := s.values[key]; !exists {
		s.put(key, value)
	}
}

func (s *store) put(key string, value []byte) {
	s.values[key] = value
	close(s.changed)
	s.changed = make(chan struct{})
}

// lookup returns the key's value or, failing that, when to look again.
func (s *store) lookup(key string, remove bool) (value []byte, found bool, changed <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, found = s.values[key]
	if remove {
		delete(s.values, key)
	}
	return value, found, s.changed
}

package driver

import "time"

const (
	streamNonBlocking  = 0x1 // CU_STREAM_NON_BLOCKING
	eventDefault       = 0x0 // CU_EVENT_DEFAULT
	eventDisableTiming = 0x2 // CU_EVENT_DISABLE_TIMING
)

// Stream is a CUstream.
type Stream uintptr

// NewStream creates a stream that does not synchronise with the default one.
func NewStream() (Stream, error) {
	return newStream(0)
}

// NewHighPriorityStream is NewStream for work that should be scheduled ahead
// of other streams' work.
func NewHighPriorityStream() (Stream, error) {
	var least, greatest int32
	err := call("cuCtxGetStreamPriorityRange", func() result { return cuCtxGetStreamPriorityRange(&least, &greatest) })
	if err != nil {
		return 0, err
	}
	return newStream(greatest)
}

func newStream(priority int32) (Stream, error) {
	return fetch("cuStreamCreateWithPriority", func(s *Stream) result {
		return cuStreamCreateWithPriority(s, streamNonBlocking, priority)
	})
}

// Query reports whether all of the stream's work has finished.
func (s Stream) Query() (bool, error) {
	err := call("cuStreamQuery", func() result { return cuStreamQuery(s) })
	if hasCode(err, notReady) {
		return false, nil
	}
	return err == nil, err
}

// Synchronize blocks until all of the stream's work has finished.
func (s Stream) Synchronize() error {
	return call("cuStreamSynchronize", func() result { return cuStreamSynchronize(s) })
}

// WaitEvent makes the stream's later work wait for the event's latest record.
func (s Stream) WaitEvent(event Event) error {
	return call("cuStreamWaitEvent", func() result { return cuStreamWaitEvent(s, event, 0) })
}

// Destroy releases the stream once its work has finished.
func (s Stream) Destroy() error {
	return call("cuStreamDestroy", func() result { return cuStreamDestroy(s) })
}

// Event is a CUevent.
type Event uintptr

// NewEvent creates an event that only orders work.
func NewEvent() (Event, error) {
	return newEvent(eventDisableTiming)
}

// NewTimingEvent creates an event that Elapsed can also measure.
func NewTimingEvent() (Event, error) {
	return newEvent(eventDefault)
}

func newEvent(flags uint32) (Event, error) {
	return fetch("cuEventCreate", func(e *Event) result { return cuEventCreate(e, flags) })
}

// Record marks the work enqueued on the stream so far.
func (e Event) Record(stream Stream) error {
	return call("cuEventRecord", func() result { return cuEventRecord(e, stream) })
}

// Destroy releases the event.
func (e Event) Destroy() error {
	return call("cuEventDestroy", func() result { return cuEventDestroy(e) })
}

// Elapsed returns the time between two finished timing events.
func Elapsed(start, end Event) (time.Duration, error) {
	milliseconds, err := fetch("cuEventElapsedTime", func(ms *float32) result { return cuEventElapsedTime(ms, start, end) })
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

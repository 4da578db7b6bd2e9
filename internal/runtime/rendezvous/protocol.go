// Package rendezvous is a small key-value store over TCP, through which the
// ranks of a job find each other at start-up.
//
// It has no authentication: serve it only on a network that the job trusts.
package rendezvous

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// Limits of a key and of a value, in bytes.
const (
	MaxKeySize         = 4 << 10
	MaxValueSize int64 = 8 << 30
)

// A connection opens with the magic and a version byte from each side. Frames
// follow: an opcode, a u16 key length and a u64 value length, little-endian,
// and then the key and the value.
const (
	magic           = "LOCKSTEP"
	protocolVersion = 1
	headerSize      = 1 + 2 + 8

	greetingTimeout = 10 * time.Second
)

type opcode byte

const (
	opSet opcode = iota + 1
	opGet
	opTake
	opReply
	opReceived // confirms the reply to opTake
)

// keepAlive notices within half a minute a host that vanished without a word.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 5 * time.Second, Count: 4}

var errIncompatible = errors.New("incompatible peer")

func writeGreeting(w io.Writer) error {
	_, err := w.Write(append([]byte(magic), protocolVersion))
	return err
}

func readGreeting(r io.Reader) (version byte, err error) {
	var greeting [len(magic) + 1]byte
	if _, err := io.ReadFull(r, greeting[:]); err != nil {
		return 0, err
	}
	if string(greeting[:len(magic)]) != magic {
		return 0, fmt.Errorf("%w: another service is using the address", errIncompatible)
	}
	return greeting[len(magic)], nil
}

type frame struct {
	op    opcode
	key   string
	value []byte
}

func checkSizes(key, value uint64) error {
	switch {
	case key > MaxKeySize:
		return fmt.Errorf("key of %d bytes exceeds the limit of %d", key, MaxKeySize)
	case value > uint64(MaxValueSize):
		return fmt.Errorf("value of %d bytes exceeds the limit of %d", value, MaxValueSize)
	}
	return nil
}

func writeFrame(w io.Writer, f frame) error {
	header := binary.LittleEndian.AppendUint16([]byte{byte(f.op)}, uint16(len(f.key)))
	header = binary.LittleEndian.AppendUint64(header, uint64(len(f.value)))
	parts := net.Buffers{append(header, f.key...), f.value}
	_, err := parts.WriteTo(w)
	return err
}

func readFrame(r io.Reader) (frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return frame{}, err
	}
	op := opcode(header[0])
	if op < opSet || op > opReceived {
		return frame{}, fmt.Errorf("unknown opcode %d", op)
	}
	keySize, valueSize := uint64(binary.LittleEndian.Uint16(header[1:])), binary.LittleEndian.Uint64(header[3:])
	if err := checkSizes(keySize, valueSize); err != nil {
		return frame{}, err
	}
	key, err := readBytes(r, keySize)
	if err != nil {
		return frame{}, err
	}
	value, err := readBytes(r, valueSize)
	return frame{op, string(key), value}, err
}

// readBytes allocates in step with what has arrived, so that a false length
// costs little. The steps are fractions of size, so a true one does too.
func readBytes(r io.Reader, size uint64) ([]byte, error) {
	const firstStep, growth = 64 << 10, 16
	var start []byte
	if size > firstStep {
		var err error
		if start, err = readBytes(r, size/growth); err != nil {
			return nil, err
		}
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(r, data[copy(data, start):]); err != nil {
		return nil, err
	}
	return data, nil
}

package hfconfig

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
)

// fields reads typed values from an object. It keeps the first error and from then on returns
// harmless values, so that a config reads as a plain list of keys.
type fields struct {
	members object
	prefix  string // names the enclosing key in messages
	err     *error
}

func (f fields) fail(err error) {
	if *f.err == nil {
		*f.err = err
	}
}

func (f fields) reject(key, want string) {
	f.fail(fmt.Errorf("%s%s is %s; it must be %s", f.prefix, key, excerpt(f.members[key]), want))
}

func (f fields) unsupported(key, supported string) {
	f.fail(fmt.Errorf("%s%s %s is not supported; supported: %s", f.prefix, key, excerpt(f.members[key]), supported))
}

// has reports whether key has a value other than null.
func (f fields) has(key string) bool {
	value, ok := f.members[key]
	return ok && value != null
}

func (f fields) absent(key string) bool {
	_, ok := f.members[key]
	return !ok
}

func (f fields) require(key string) {
	if f.absent(key) {
		f.fail(fmt.Errorf("the required key %s%s is missing", f.prefix, key))
	} else if !f.has(key) {
		f.fail(fmt.Errorf("the required key %s%s is null", f.prefix, key))
	}
}

func (f fields) number(key string, fallback float64, want string, valid func(float64) bool) float64 {
	if !f.has(key) {
		return fallback
	}
	value, err := strconv.ParseFloat(f.members[key], 64)
	if err != nil && f.members[key][0] == '"' {
		want += ", without quotes"
	}
	if err != nil || math.IsInf(value, 0) || math.IsNaN(value) || !valid(value) {
		f.reject(key, want)
		return fallback
	}
	return value
}

func (f fields) integer(key string, fallback, least, most int64) int64 {
	want := fmt.Sprintf("a whole number from %d to %d", least, most)
	return int64(f.number(key, float64(fallback), want, func(value float64) bool {
		return value == math.Trunc(value) && value >= float64(least) && value <= float64(most)
	}))
}

// size reads a required size.
func (f fields) size(key string, most int64) int64 {
	f.require(key)
	return f.integer(key, 1, 1, most)
}

func (f fields) sizeOr(key string, fallback int64) int64 {
	return f.integer(key, fallback, 1, MaxSize)
}

func (f fields) positive(key string, fallback float64) float64 {
	return f.number(key, fallback, "a positive number", func(value float64) bool { return value > 0 })
}

func (f fields) nonNegative(key string, fallback float64) float64 {
	return f.number(key, fallback, "a number, 0 or more", func(value float64) bool { return value >= 0 })
}

func (f fields) dropout(key string, fallback float64) float64 {
	return f.number(key, fallback, "at least 0 and below 1", func(value float64) bool { return value >= 0 && value < 1 })
}

func (f fields) flag(key string, fallback bool) bool {
	if !f.has(key) {
		return fallback
	}
	switch f.members[key] {
	case "true", "1":
		return true
	case "false", "0":
		return false
	}
	f.reject(key, "true or false")
	return fallback
}

func (f fields) text(key, fallback string) string {
	value := fallback
	if f.has(key) && json.Unmarshal([]byte(f.members[key]), &value) != nil {
		f.reject(key, "a string")
	}
	return value
}

func (f fields) texts(key string) []string {
	var values []string
	if f.has(key) && json.Unmarshal([]byte(f.members[key]), &values) != nil {
		f.reject(key, "a list of strings")
	}
	return values
}

// nested returns the fields of the object at key: none if it is absent or null.
func (f fields) nested(key string) fields {
	inner := fields{prefix: f.prefix + key + ".", err: f.err}
	if f.has(key) {
		var err error
		if inner.members, err = parseObject(f.members[key]); err != nil {
			f.reject(key, "an object or null")
		}
	}
	return inner
}

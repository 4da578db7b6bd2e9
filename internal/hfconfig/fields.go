package hfconfig

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
)

// Fields reads typed values from a config. A key that is absent or null takes the given fallback, which
// should be transformers' default. Fields keeps the first error and from then on returns harmless values,
// so that reading a config is a plain list of keys. [Fields.Complete] returns that error.
type Fields struct {
	members object
	// spelled holds each value that has been read, as an export should spell it. transformers is stricter
	// than we are: it refuses 4096.0 for a size, and most nulls.
	spelled object
	prefix  string // names the enclosing key in messages
	*findings
}

// findings are shared by the Fields of a file and of the objects in it.
type findings struct {
	err, inexact error
	notes        []string
}

// Fail refuses the config.
func (f Fields) Fail(err error) {
	if f.err == nil {
		f.err = err
	}
}

// Reject refuses a value that makes no sense, and says what the key takes.
func (f Fields) Reject(key, want string) {
	f.Fail(fmt.Errorf("%s%s is %s; it must be %s", f.prefix, key, excerpt(f.members[key]), want))
}

// Unsupported refuses a value that transformers takes and we do not.
func (f Fields) Unsupported(key, supported string) {
	f.Fail(f.unsupported(key, supported))
}

// Inexact is Unsupported for a value that changes neither shapes nor cost. The model can still be priced.
func (f Fields) Inexact(key, supported string) {
	if f.inexact == nil {
		f.inexact = f.unsupported(key, supported)
	}
}

func (f Fields) unsupported(key, supported string) error {
	return fmt.Errorf("%s%s %s is not supported; supported: %s", f.prefix, key, excerpt(f.members[key]), supported)
}

// Note adds a line to [Config.Notes].
func (f Fields) Note(format string, args ...any) {
	f.notes = append(f.notes, fmt.Sprintf(format, args...))
}

// Set gives a key a value, whatever the file says. An export has that value too.
func (f Fields) Set(key string, value any) {
	text, err := json.Marshal(value)
	if err != nil {
		f.Fail(err)
	}
	f.members[key] = string(text)
}

// Default is Set for a key that is absent. It serves where null does not mean the default.
func (f Fields) Default(key string, value any) {
	if f.Absent(key) {
		f.Set(key, value)
	}
}

// Has reports whether key has a value other than null.
func (f Fields) Has(key string) bool {
	value, ok := f.members[key]
	return ok && value != null
}

// Absent reports whether key is missing. A key that is null is not.
func (f Fields) Absent(key string) bool {
	_, ok := f.members[key]
	return !ok
}

func (f Fields) require(key string) {
	if f.Absent(key) {
		f.Fail(fmt.Errorf("the required key %s%s is missing", f.prefix, key))
	} else if !f.Has(key) {
		f.Fail(fmt.Errorf("the required key %s%s is null", f.prefix, key))
	}
}

func (f Fields) number(key string, fallback float64, want string, valid func(float64) bool) (value float64) {
	defer func() { f.spelled[key] = decimal(value) }()
	if !f.Has(key) {
		return fallback
	}
	value, err := strconv.ParseFloat(f.members[key], 64)
	if err != nil && f.members[key][0] == '"' {
		want += ", without quotes"
	}
	if err != nil || math.IsInf(value, 0) || math.IsNaN(value) || !valid(value) {
		f.Reject(key, want)
		return fallback
	}
	return value
}

// Integer reads a whole number from least to most.
func (f Fields) Integer(key string, fallback, least, most int64) int64 {
	want := fmt.Sprintf("a whole number from %d to %d", least, most)
	value := int64(f.number(key, float64(fallback), want, func(value float64) bool {
		return value == math.Trunc(value) && value >= float64(least) && value <= float64(most)
	}))
	f.spelled[key] = strconv.FormatInt(value, 10)
	return value
}

// Size reads a required size.
func (f Fields) Size(key string, most int64) int64 {
	f.require(key)
	return f.Integer(key, 1, 1, most)
}

// AliasedSize reads a required size that transformers takes under either of two names.
func (f Fields) AliasedSize(key, alias string, most int64) int64 {
	if !f.Has(key) && f.Has(alias) {
		key, alias = alias, key
	}
	size := f.Size(key, most)
	if other := f.Integer(alias, size, 1, most); other != size {
		f.Fail(fmt.Errorf("%s (%d) and %s (%d) name the same size, but differ", key, size, alias, other))
	}
	return size
}

// SizeOr reads a size that may be left out.
func (f Fields) SizeOr(key string, fallback int64) int64 {
	return f.Integer(key, fallback, 1, MaxSize)
}

func (f Fields) positive(key string, fallback float64) float64 {
	return f.number(key, fallback, "a positive number", func(value float64) bool { return value > 0 })
}

// PositiveOrNull reads a positive number, and gives 0 for a null or for a key that is absent.
func (f Fields) PositiveOrNull(key string) float64 {
	if !f.Has(key) {
		return 0
	}
	return f.positive(key, 1)
}

// SizeOrNull is PositiveOrNull for a size.
func (f Fields) SizeOrNull(key string) int64 {
	if !f.Has(key) {
		return 0
	}
	return f.SizeOr(key, 1)
}

// NonNegative reads a finite number that is 0 or more.
func (f Fields) NonNegative(key string, fallback float64) float64 {
	return f.number(key, fallback, "a number, 0 or more", func(value float64) bool { return value >= 0 })
}

// Dropout reads a probability below 1.
func (f Fields) Dropout(key string, fallback float64) float64 {
	return f.number(key, fallback, "at least 0 and below 1", func(value float64) bool { return value >= 0 && value < 1 })
}

// Flag reads true or false, which may be written 1 or 0.
func (f Fields) Flag(key string, fallback bool) (value bool) {
	defer func() { f.spelled[key] = strconv.FormatBool(value) }()
	if !f.Has(key) {
		return fallback
	}
	switch f.members[key] {
	case "true", "1":
		return true
	case "false", "0":
		return false
	}
	f.Reject(key, "true or false")
	return fallback
}

// Text reads a string.
func (f Fields) Text(key, fallback string) string {
	value := fallback
	f.decode(key, &value, "a string")
	return value
}

// Numbers reads a list of numbers.
func (f Fields) Numbers(key string) []float64 {
	var values []float64
	f.decode(key, &values, "a list of numbers")
	return values
}

// Texts reads a list of strings.
func (f Fields) Texts(key string) []string {
	var values []string
	f.decode(key, &values, "a list of strings")
	return values
}

// nested returns the fields of the object at key: none if it is absent or null.
func (f Fields) nested(key string) Fields {
	inner := Fields{spelled: object{}, prefix: f.prefix + key + ".", findings: f.findings}
	if f.Has(key) {
		var err error
		inner.members, err = parseObject(f.members[key])
		if err != nil {
			f.Reject(key, "an object or null")
		}
	}
	return inner
}

// decode leaves target as it is if key has no value.
func (f Fields) decode(key string, target any, want string) {
	if !f.Has(key) {
		return
	}
	if err := json.Unmarshal([]byte(f.members[key]), target); err != nil {
		f.Reject(key, want)
	}
}

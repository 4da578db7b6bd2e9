package rendezvous

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

const moment = 30 * time.Millisecond

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func listen(t *testing.T, address string) net.Listener {
	listener, err := net.Listen("tcp", address)
	require.NoError(t, err)
	return listener
}

func serve(t *testing.T, address string) (*Server, string) {
	listener := listen(t, address)
	server := Serve(listener)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	return server, listener.Addr().String()
}

func dial(t *testing.T, address string) *Client {
	client, err := Dial(t.Context(), address)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return client
}

func dialRaw(t *testing.T, address, message string) net.Conn {
	conn, err := net.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(5*time.Second)))
	_, err = io.WriteString(conn, message)
	require.NoError(t, err)
	return conn
}

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), moment)
	t.Cleanup(cancel)
	return ctx
}

// blocked starts f, checks that it waits, and returns its eventual result.
func blocked(t *testing.T, f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	time.Sleep(moment)
	require.Empty(t, done)
	return done
}

func getter(t *testing.T, client *Client, key string, value *[]byte) func() error {
	return func() (err error) {
		*value, err = client.Get(t.Context(), key)
		return err
	}
}

func TestGetWaitsAndTakeDeletes(t *testing.T) {
	_, address := serve(t, "127.0.0.1:0")
	client := dial(t, address)
	large := make([]byte, 5<<20+3)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	for _, want := range [][]byte{large, {}} {
		var got []byte
		done := blocked(t, getter(t, client, "key", &got))
		require.NoError(t, client.Set(t.Context(), "key", want))
		require.NoError(t, <-done)
		require.True(t, bytes.Equal(want, got))

		got, err := dial(t, address).Take(t.Context(), "key")
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got))
		_, err = client.Take(briefly(t), "key")
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	require.ErrorContains(t, client.Set(t.Context(), strings.Repeat("k", MaxKeySize+1), nil), "exceeds the limit")
}

func TestUnconfirmedTakeKeepsTheValue(t *testing.T) {
	_, address := serve(t, "127.0.0.1:0")
	client := dial(t, address)
	require.NoError(t, client.Set(t.Context(), "key", []byte("value")))
	conn := dialRaw(t, address, "")
	require.NoError(t, greet(conn))
	require.NoError(t, writeFrame(conn, frame{op: opTake, key: "key"}))
	_, err := readFrame(conn)
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	got, err := client.Take(t.Context(), "key")
	require.NoError(t, err)
	require.Equal(t, "value", string(got))
}

func TestDialRetriesUntilTheServerIsUp(t *testing.T) {
	server, address := serve(t, "127.0.0.1:0")
	require.NoError(t, server.Close())
	_, err := Dial(briefly(t), address)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	done := blocked(t, func() error {
		client, err := Dial(t.Context(), address)
		if err != nil {
			return err
		}
		return client.Close()
	})
	serve(t, address)
	require.NoError(t, <-done)
}

func TestDialRejectsOtherServers(t *testing.T) {
	for greeting, reason := range map[string]string{"HTTP/1.1 400": "another service", magic + "\x09": "version 9"} {
		listener := listen(t, "127.0.0.1:0")
		done := blocked(t, func() error {
			_, err := Dial(t.Context(), listener.Addr().String())
			return err
		})
		conn, err := listener.Accept()
		require.NoError(t, err)
		_, err = io.WriteString(conn, greeting)
		require.NoError(t, err)
		require.ErrorContains(t, <-done, reason)
		require.NoError(t, conn.Close())
		require.NoError(t, listener.Close())
	}
}

func TestStrayClientsDoNoHarm(t *testing.T) {
	server, address := serve(t, "127.0.0.1:0")
	dialRaw(t, address, "")
	for _, message := range []string{"GET /healthz HTTP/1.1\r\n\r\n", magic + "\x09", magic + "\x01" + "not a frame at all"} {
		_, err := io.ReadAll(dialRaw(t, address, message))
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded, "%q was not dropped", message)
	}
	client := dial(t, address)
	require.NoError(t, client.Set(t.Context(), "key", nil))
	require.NoError(t, client.Close())
	ctx, cancel := context.WithTimeout(t.Context(), greetingTimeout/2)
	defer cancel()
	require.NoError(t, server.Shutdown(ctx), "the silent connection is no client")
}

func TestLostServer(t *testing.T) {
	server, address := serve(t, "127.0.0.1:0")
	client := dial(t, address)
	done := blocked(t, getter(t, client, "never", new([]byte)))
	require.ErrorIs(t, server.Shutdown(briefly(t)), context.DeadlineExceeded)
	require.ErrorIs(t, <-done, ErrServerLost)
	require.ErrorIs(t, client.Set(t.Context(), "key", nil), ErrServerLost)
}

func TestShutdownWaitsForClients(t *testing.T) {
	server, address := serve(t, "127.0.0.1:0")
	client := dial(t, address)
	shutdown := blocked(t, func() error { return server.Shutdown(t.Context()) })
	require.NoError(t, client.Set(t.Context(), "key", nil))
	get := blocked(t, getter(t, client, "never", new([]byte)))
	require.NoError(t, client.Close())
	require.ErrorIs(t, <-get, net.ErrClosed)
	require.NoError(t, <-shutdown)
}

package lockstep

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/lockstep-ml/lockstep/internal/runtime/rendezvous"
)

// farewell is how long rank 0 keeps the store up for the others to finish.
const farewell = 30 * time.Second

// A Cluster is this process's link to the others of its job, one for each rank.
type Cluster struct {
	rank, size, localRank int
	timeout               time.Duration
	server                *rendezvous.Server
	store                 *rendezvous.Client
	sessions              int
}

// Join meets the job's other processes, as the variables RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and
// MASTER_PORT describe them; rank 0 listens at that address. Without WORLD_SIZE it returns nil, which
// RunOptions takes as a job of one process. Timeout bounds every wait for a rank; 0 is forever.
func Join(ctx context.Context, timeout time.Duration) (*Cluster, error) {
	if os.Getenv("WORLD_SIZE") == "" {
		return nil, nil
	}
	c := &Cluster{timeout: timeout}
	for name, number := range map[string]*int{"RANK": &c.rank, "WORLD_SIZE": &c.size, "LOCAL_RANK": &c.localRank} {
		var err error
		if *number, err = strconv.Atoi(os.Getenv(name)); err != nil || *number < 0 {
			return nil, fmt.Errorf("the variable %s is %q, not a number", name, os.Getenv(name))
		}
	}
	address := net.JoinHostPort(os.Getenv("MASTER_ADDR"), os.Getenv("MASTER_PORT"))
	if c.rank == 0 {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return nil, err
		}
		c.server = rendezvous.Serve(listener)
	}
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	var err error
	if c.store, err = rendezvous.Dial(ctx, address); err != nil && c.server != nil {
		err = errors.Join(err, c.server.Close())
	}
	return c, err
}

// Rank is this process's rank.
func (c *Cluster) Rank() int { return c.rank }

// Size is the number of processes.
func (c *Cluster) Size() int { return c.size }

// LocalRank is this process's place among those on its machine.
func (c *Cluster) LocalRank() int { return c.localRank }

// Close leaves the cluster. Close its sessions first.
func (c *Cluster) Close() error {
	err := c.store.Close()
	if c.server != nil {
		ctx, cancel := context.WithTimeout(context.Background(), farewell)
		defer cancel()
		err = errors.Join(err, c.server.Shutdown(ctx))
	}
	return err
}

// newPrefix keeps each session's keys apart.
func (c *Cluster) newPrefix(fingerprint string) string {
	c.sessions++
	return fmt.Sprint(fingerprint, "/", c.sessions, "/")
}

type prefixed struct {
	store  *rendezvous.Client
	prefix string
}

func (p prefixed) Set(ctx context.Context, key string, value []byte) error {
	return p.store.Set(ctx, p.prefix+key, value)
}

func (p prefixed) Get(ctx context.Context, key string) ([]byte, error) {
	return p.store.Get(ctx, p.prefix+key)
}

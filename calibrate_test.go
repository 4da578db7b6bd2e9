package lockstep_test

import (
	"encoding/json"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
)

func TestAClusterTimesItsOwnCollectives(t *testing.T) {
	if testing.Short() {
		t.Skip("sends gigabytes over loopback")
	}
	var results [4]*lockstep.Calibration
	var ranks sync.WaitGroup
	store := new(memoryStore)
	for rank := range results {
		ranks.Go(func() {
			c, err := lockstep.Join(t.Context(), lockstep.ClusterOptions{Rank: rank, Size: len(results), Store: store, Address: "127.0.0.1"})
			if !assert.NoError(t, err) {
				return
			}
			results[rank], err = lockstep.Calibrate(t.Context(), lockstep.CalibrateOptions{
				Hardware: lockstep.Hardware{GPU: "h200", GPUsPerNode: 2}, Cluster: c, Backend: lockstep.Host,
			})
			assert.NoError(t, err)
			assert.NoError(t, c.Close())
		})
	}
	ranks.Wait()
	require.NotNil(t, results[0])
	require.Len(t, results[0].Timings, 12, "within a node, and over both")
	var profile struct{ Sources map[string][]string }
	require.NoError(t, json.Unmarshal(results[0].Profile, &profile))
	measured := profile.Sources["measured by lockstep calibrate on 4 CPU ranks"]
	assert.Subset(t, measured, []string{"link_bandwidth", "network_latency"})
	assert.NotContains(t, measured, "matmul_efficiency")
}

package machine

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

func software(driverCUDA int, driver string) Software {
	return Software{
		Driver: Library{Name: "driver", Version: driver, Path: "/lib/libcuda.so.550", CUDA: driverCUDA},
		Libraries: []Library{
			{Name: "NVRTC", Version: "13.0", Path: "/env/libnvrtc.so.13", CUDA: 13},
			{Name: "cuDNN", Version: "9.14.0", Path: "/env/libcudnn.so.9", CUDA: 12},
			{Name: "NCCL", Version: "2.28.3"},
		},
	}
}

func TestAnOldDriverIsExplained(t *testing.T) {
	require.NoError(t, software(13, "CUDA 13.0").Mismatch())
	old := software(12, "CUDA 12.4")
	const want = "the driver (/lib/libcuda.so.550) supports CUDA 12.4, but CUDA 13 is needed by NVRTC 13.0 (/env/libnvrtc.so.13): " +
		"update the driver, or replace those libraries with their builds for CUDA 12"
	require.EqualError(t, old.Mismatch(), want)
	require.Contains(t, old.findings(), Finding{Problem, "versions", want})
	require.ErrorContains(t, old.Explain(errors.New("cuModuleLoadData: invalid image"), "node", GPU{}), want)
}

func TestNCCLsErrorsGetTheirPlaceAndRemedy(t *testing.T) {
	for message, remedy := range map[string]string{
		"failed to peer with device 3(=4b000): 217":                     "on node7 between GPU 2 and GPU 3, which NCCL_P2P_DISABLE=1 avoids",
		"Cuda failure 'peer access is not supported between these two'": "on node7 between GPU 2 and its peer, which NCCL_P2P_DISABLE=1",
		"Error while creating shared memory segment /dev/shm/nccl-x":    "--shm-size",
		"Call to ibv_reg_mr failed":                                     "ulimit -l",
		"something new":                                                 "something new [",
	} {
		cause := errors.New(message)
		err := software(13, "CUDA 13.0").Explain(cause, "node7", GPU{2, "H100", "GPU-abc"})
		require.ErrorIs(t, err, cause)
		for _, part := range []string{message, remedy, "[node7, GPU 2 (H100, GPU-abc); driver CUDA 13.0, NVRTC 13.0, cuDNN 9.14.0, NCCL 2.28.3]"} {
			require.ErrorContains(t, err, part)
		}
	}
}

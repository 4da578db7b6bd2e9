package report_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/report"
)

// browse opens a page in Chromium, which is on PATH or named by $CHROMIUM.
func browse(t *testing.T, page *report.Page) context.Context {
	t.Helper()
	browser, err := exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium"))
	if err != nil {
		t.Skip("no browser: ", err)
	}
	var text bytes.Buffer
	require.NoError(t, page.Write(&text))
	path := filepath.Join(t.TempDir(), "report.html")
	require.NoError(t, os.WriteFile(path, text.Bytes(), 0o600))

	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(browser), chromedp.DisableGPU, chromedp.WindowSize(1280, 1000))
	for _, flag := range []string{"disable-quic", "disable-background-networking", "disable-component-update", "disable-sync"} {
		options = append(options, chromedp.Flag(flag, true))
	}
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	ctx, stop := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(stop)
	ctx, stop = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(stop)
	ctx, stop = chromedp.NewContext(ctx)
	t.Cleanup(stop)
	require.NoError(t, chromedp.Do(ctx, chromedp.Navigate("file://"+path)))
	return ctx
}

func evaluate[T any](ctx context.Context, t *testing.T, script string) T {
	t.Helper()
	result, err := chromedp.Run(ctx, chromedp.Evaluate[T](script))
	require.NoError(t, err, script)
	return result
}

func TestThePageDrawsZoomsAndKeepsTextAsText(t *testing.T) {
	const markup = `</script><b id=stray>"bold" & <!--`
	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: 2}}, func(b *graph.Builder) {
		x := b.Input("x", graph.F32, []int{8192, 4096}, graph.Sharded("dp"))
		b.Output("y", x.Transpose(1, 0).MatMul(x).Reshard(graph.Layout{}))
	})
	_, timeline := simulated(t, job, err)
	timeline.Ranks[0].Name, timeline.Ranks[0].Streams[0].Name = markup, markup
	ctx := browse(t, &report.Page{
		Title: markup, Timeline: timeline, Figures: []report.Figure{{Name: "Step", Value: markup}},
		Time: []report.Share{{Name: markup, Percent: 50}}, Exposed: []report.Exposure{{Source: markup}},
	})
	text := func(selector string) string {
		return evaluate[string](ctx, t, fmt.Sprintf("document.querySelector(%q).textContent", selector))
	}
	for _, selector := range []string{"title", "h1", "#answer .value", "#exposed code", "#rank option"} {
		assert.Equal(t, markup, text(selector), selector)
	}
	assert.False(t, evaluate[bool](ctx, t, "document.getElementById('stray') !== null"))
	assert.Zero(t, evaluate[int](ctx, t, "performance.getEntriesByType('resource').length"))

	for _, canvas := range []string{"timeline", "memory"} {
		inked := evaluate[float64](ctx, t, `(c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data
			.filter((channel, i) => i % 4 == 3 && channel).length / c.width / c.height)(`+canvas+`)`)
		assert.Greater(t, inked, 0.1, canvas)
	}

	corner := evaluate[[]float64](ctx, t, "(r => [r.left, r.top])(timeline.getBoundingClientRect())")
	require.NoError(t, chromedp.Do(ctx, chromedp.MouseClickXY(corner[0]+300, corner[1]+30)))
	require.NoError(t, chromedp.Do(ctx, chromedp.MouseEvent(chromedp.MouseMoved, corner[0]+301, corner[1]+30)))
	_, err = chromedp.Run(ctx, chromedp.Poll[bool]("!tip.hidden"))
	require.NoError(t, err)
	assert.Regexp(t, `(?s)^matmul: .* on `+regexp.QuoteMeta(markup)+`.*browser_test.go:\d+$`, text("#tip"))

	picture := func() string { return text("#range") + evaluate[string](ctx, t, "timeline.toDataURL()") }
	whole := picture()
	require.NoError(t, chromedp.Do(ctx, chromedp.Click("#zoom-in")))
	zoomed := picture()
	assert.True(t, zoomed != whole, "zooming changes the picture")
	require.NoError(t, chromedp.Do(ctx, chromedp.Click("#reset")))
	assert.True(t, picture() == whole, "the whole step comes back")
	require.NoError(t, chromedp.Do(ctx, chromedp.MouseClickXY(corner[0]+30, corner[1]+30)))
	assert.True(t, picture() != whole, "a click on a rank's name closes its streams")
}

package doctor

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAdviceFollowsBothPaths(t *testing.T) {
	wrong := errors.New("wrong data arrived")
	for name, c := range map[string]struct {
		gain               float64
		inUse              bool
		provider, direct   error // of the read
		status             Status
		detail, containFix string
	}{
		"faster":            {gain: 2, status: OK, detail: "at 2.00 times the provider's rate: set SIDEWAY_DIRECT=1 to use it"},
		"faster and in use": {gain: 2, inUse: true, status: OK, detail: "keep SIDEWAY_DIRECT=1"},
		"no faster":         {gain: 1.01, status: OK, detail: "shows no gain"},
		"wrong":             {gain: 2, direct: wrong, status: Warn, detail: "read: passes on the provider's path, but fails", containFix: "unset"},
		"wrong and in use":  {gain: 2, inUse: true, direct: wrong, status: Fail, detail: "wrong data arrived", containFix: "unset"},
		"nothing to go by":  {gain: 2, provider: wrong, status: Warn, detail: "only 9 of 10 operations"},
	} {
		t.Run(name, func(t *testing.T) {
			var e checker
			e.compare(t.Context(), trials(true), c.inUse, func(trial trial, direct bool) (float64, error) {
				rate, err := 1e6, c.provider
				if direct {
					rate, err = c.gain*1e6, c.direct
				}
				if trial.name != "read" {
					err = nil
				}
				return rate, err
			})
			require.Equal(t, &Rates{Provider: 1e6, Direct: c.gain * 1e6}, e.findings[0].Rates)
			last := e.findings[len(e.findings)-1]
			require.Equal(t, c.status, last.Status)
			require.Contains(t, last.Detail, c.detail)
			require.Contains(t, last.Fix, c.containFix)
		})
	}
}

func TestRatesThatDisagreeAreNoGroundForAdvice(t *testing.T) {
	require.Contains(t, advice([]float64{2.2, 1.9, 0.4, 1}, false), "run this again on an idle machine")
}

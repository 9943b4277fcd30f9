package main

// This file makes perftest's command lines work: its other names for our flags, the flags that
// change nothing here, getopt's prefixes, and a refusal by name for all the rest.

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// perftestAliases maps perftest's names to ours, where they differ. Like all names in this file, they are
// spelled as flagName returns them.
var perftestAliases = map[string]string{
	"ib-dev": "device", "bind-source-ip": "bind", "source-ip": "bind", "com-rdma-cm": "comm-rdma-cm",
}

// defineIgnored defines the flags that ask for what sideway perf does anyway, or turn off what it lacks.
func defineIgnored(set *pflag.FlagSet) {
	ignored := pflag.NewFlagSet("", pflag.ContinueOnError)
	for name, short := range map[string]string{
		"cpu-freq": "F", "nopeak": "N", "comm-rdma-cm": "z", "perform-warm-up": "", "dont-xchg-versions": "",
		"use-old-post-send": "", "ipv6-addr": "", "disable-dynamic-polling": "", "disable-numa": "",
	} {
		ignored.BoolP(name, short, false, "")
	}
	ignored.StringP("margin", "f", "", "")
	ignored.String("force-link", "", "")
	ignored.VisitAll(func(f *pflag.Flag) { f.Hidden = true })
	set.AddFlagSet(ignored)
}

// unsupportedShort are the letters of perftest's flags that sideway perf lacks, with their long names.
var unsupportedShort = map[string]string{
	"X": "vector", "g": "mcg", "M": "mgid", "V": "version", "C": "report-cycles", "H": "report-histogram",
	"U": "report-unsorted", "O": "dualport", "w": "limit-bw", "y": "limit-msgrate", "W": "report-counters",
	"B": "source-mac", "E": "dest-mac", "J": "dest-ip", "K": "dest-port", "k": "source-port", "Y": "ethertype",
	"Z": "server", "P": "client", "v": "mac-fwd", "G": "use-rss",
}

// unsupportedLong are the flags of perftest that sideway perf lacks, and that have no letter.
var unsupportedLong = strings.Fields(`
	run-infinitely reversed report-both report-per-port report-histogrm output out-json out-json-file cpu-util
	use-srq use-null-mr no-lock mr-per-qp odp use-hugepages mmap mmap-offset payload-file-path inline-recv
	recv-post-list cqe-poll dlid wait-destroy latency-gap write-with-imm send-with-imm unsolicited-write
	connectionless use-ooo no-enhanced-reorder congest-type log-dci-streams log-active-dci-streams
	burst-size typical-pkt-size rate-limit rate-limit-type rate-units
	use-cuda use-cuda-bus-id use-cuda-dmabuf use-cuda-pcie-mapping use-data-direct cuda-mem-type gpu-touch
	use-musa use-musa-bus-id use-musa-dmabuf use-musa-pcie-mapping use-rocm use-rocm-dmabuf use-neuron
	use-neuron-dmabuf use-hl use-mlu use-mlu-dmabuf use-opencl opencl-platform-id use-ib-dm-dmabuf
	aes-xts aes-block-size encrypt-on-tx sig-before sig-offload kek-path credentials-path data-enc-keys-number
	data-enc-key-app-path data-validation data-validation-debug tph-mem ph cpu-id pin-cores numa-node
	remote-mac local-mac remote-ip local-ip remote-port local-port tcp raw-ipv6 raw-mcast promiscuous sniffer
	flows flows-burst reply-every vlan-en vlan-pcp`)

func isUnsupported(name string) bool {
	return slices.Contains(unsupportedLong, name) || slices.Contains(slices.Collect(maps.Values(unsupportedShort)), name)
}

// perfFlagNames maps every long name that perf or perftest has to the flag that it stands for.
var perfFlagNames = sync.OnceValue(func() map[string]string {
	names := maps.Clone(perftestAliases)
	for _, name := range slices.Concat(unsupportedLong, slices.Collect(maps.Values(unsupportedShort)), []string{"help", "json"}) {
		names[name] = name
	}
	newPerfFlags(pflag.NewFlagSet("", pflag.ContinueOnError)).set.VisitAll(func(f *pflag.Flag) { names[f.Name] = f.Name })
	return names
})

// matchingFlags returns the flag with exactly the typed name, or else all flags whose names start with it.
func matchingFlags(typed string) (matches []string) {
	typed = flagName(typed)
	exact, found := perfFlagNames()[typed]
	if found {
		return []string{exact}
	}
	for name, flag := range perfFlagNames() {
		if strings.HasPrefix(name, typed) {
			matches = append(matches, flag)
		}
	}
	slices.Sort(matches)
	return slices.Compact(matches)
}

// acceptPerftestFlags makes a command accept unique prefixes of its flags, and refuse perftest's other flags
// by name. Call it after AddCommand, which would overwrite the function that normalizes names.
func acceptPerftestFlags(command *cobra.Command) {
	command.SetGlobalNormalizationFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		matches := matchingFlags(name)
		if len(matches) == 1 {
			name = matches[0]
		}
		return pflag.NormalizedName(name)
	})
	command.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return explainUnknownFlag(err) })
}

func explainUnknownFlag(err error) error {
	var unknown *pflag.NotExistError
	if !errors.As(err, &unknown) {
		return err
	}
	typed := unknown.GetSpecifiedName()
	if unknown.GetSpecifiedShortnames() != "" {
		long, found := unsupportedShort[typed]
		if found {
			return errors.Errorf("perftest's -%s (--%s) is not supported", typed, long)
		}
		return err
	}
	matches := matchingFlags(typed)
	switch {
	case len(matches) == 0:
		return err
	case !slices.ContainsFunc(matches, func(name string) bool { return !isUnsupported(name) }):
		return errors.Errorf("perftest's --%s is not supported", typed)
	default:
		return errors.Errorf("--%s is ambiguous: it may be --%s", typed, strings.Join(matches, ", --"))
	}
}

package main

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/rsocket"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("rdma_"+name, help, labels, nil)
}

var (
	acceptedDesc      = describe("connections_accepted_total", "Handshakes that succeeded.", "protocol")
	refusedDesc       = describe("connections_refused_total", "Dialers that got no connection.", "protocol", "reason")
	openDesc          = describe("connections_open", "Connections that are not yet closed.", "protocol")
	bytesDesc         = describe("bytes_total", "Bytes of the program's data.", "protocol", "direction")
	messagesDesc      = describe("messages_total", "Messages that carried the program's data.", "protocol", "direction")
	stalledDesc       = describe("stalled_seconds_total", "Time that data waited for the peer's credits.", "protocol")
	registrationsDesc = describe("registrations_total", "Registrations of memory.", "protocol")
	lockedDesc        = describe("locked_bytes", "Registered memory that connections hold.", "protocol")

	portActiveDesc  = describe("port_active", "Whether the port carries traffic.", "device", "port")
	portCounterDesc = describe("port_counter", "A counter of the port, under its name in sysfs.", "device", "port", "name")
)

// listenerCollector exports the Stats of one listener for each protocol. Both packages use the same
// type for them. They sum over the listener's connections, so the number of series stays fixed.
type listenerCollector map[string]func() rsocket.ListenerStats

func (c listenerCollector) Describe(descs chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, descs)
}

func (c listenerCollector) Collect(metrics chan<- prometheus.Metric) {
	for protocol, stats := range c {
		put := func(kind prometheus.ValueType, desc *prometheus.Desc, value float64, labels ...string) {
			metrics <- prometheus.MustNewConstMetric(desc, kind, value, append([]string{protocol}, labels...)...)
		}
		count := func(desc *prometheus.Desc, value uint64, labels ...string) {
			put(prometheus.CounterValue, desc, float64(value), labels...)
		}
		s := stats()
		count(acceptedDesc, s.Accepted)
		count(refusedDesc, s.RefusedBacklog, "backlog")
		count(refusedDesc, s.RefusedResources, "resources")
		count(refusedDesc, s.Rejected, "rejected")
		count(refusedDesc, s.FailedHandshakes, "handshake")
		count(bytesDesc, s.BytesSent, "sent")
		count(bytesDesc, s.BytesReceived, "received")
		count(messagesDesc, s.MessagesSent, "sent")
		count(messagesDesc, s.MessagesReceived, "received")
		count(registrationsDesc, s.Registrations)
		put(prometheus.CounterValue, stalledDesc, s.Stalled.Seconds())
		put(prometheus.GaugeValue, openDesc, float64(s.Open))
		put(prometheus.GaugeValue, lockedDesc, float64(s.LockedBytes))
	}
}

// portCollector exports the state and the counters of a device's ports.
type portCollector struct{ dev *sideway.Device }

func (portCollector) Describe(descs chan<- *prometheus.Desc) {
	descs <- portActiveDesc
	descs <- portCounterDesc
}

func (c portCollector) Collect(metrics chan<- prometheus.Metric) {
	for i := range c.dev.Attributes().Ports {
		if err := c.collectPort(i+1, metrics); err != nil {
			metrics <- prometheus.NewInvalidMetric(portCounterDesc, err)
		}
	}
}

func (c portCollector) collectPort(port uint8, metrics chan<- prometheus.Metric) error {
	attrs, err := c.dev.QueryPort(port)
	if err != nil {
		return err
	}
	counters, err := c.dev.QueryCounters(port)
	if err != nil {
		return err
	}
	device := c.dev.Name()
	number := strconv.Itoa(int(port))
	active := 0.0
	if attrs.State == sideway.PortActive {
		active = 1
	}
	metrics <- prometheus.MustNewConstMetric(portActiveDesc, prometheus.GaugeValue, active, device, number)
	for name, value := range counters {
		// Vendors mix counters and levels, so these have no type.
		metrics <- prometheus.MustNewConstMetric(portCounterDesc, prometheus.UntypedValue, float64(value), device, number, name)
	}
	return nil
}

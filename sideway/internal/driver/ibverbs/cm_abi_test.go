//go:build abi

package ibverbs

import (
	"testing"

	"github.com/rdma/rdma/sideway/internal/driver"
)

func TestABIOfGoCMConstantsIsThatOfTheRealHeaders(t *testing.T) {
	var c claims
	for name, event := range map[string]driver.CMEventType{
		"ADDR_RESOLVED": driver.CMAddrResolved, "ADDR_ERROR": driver.CMAddrError,
		"ROUTE_RESOLVED": driver.CMRouteResolved, "ROUTE_ERROR": driver.CMRouteError,
		"CONNECT_REQUEST": driver.CMConnectRequest, "CONNECT_RESPONSE": driver.CMConnectResponse,
		"CONNECT_ERROR": driver.CMConnectError, "UNREACHABLE": driver.CMUnreachable, "REJECTED": driver.CMRejected,
		"ESTABLISHED": driver.CMEstablished, "DISCONNECTED": driver.CMDisconnected, "DEVICE_REMOVAL": driver.CMDeviceRemoval,
		"MULTICAST_JOIN": driver.CMMulticastJoin, "MULTICAST_ERROR": driver.CMMulticastError,
		"ADDR_CHANGE": driver.CMAddrChange, "TIMEWAIT_EXIT": driver.CMTimewaitExit,
	} {
		c.add("RDMA_CM_EVENT_%s == %d", name, event)
	}
	for name, option := range map[string]driver.CMOption{
		"TOS": driver.OptionTOS, "REUSEADDR": driver.OptionReuseAddr,
		"AFONLY": driver.OptionIPv6Only, "ACK_TIMEOUT": driver.OptionAckTimeout,
	} {
		c.add("RDMA_OPTION_ID_%s == %d", name, option)
	}
	c.add("RDMA_PS_TCP == %d && RDMA_PS_UDP == %d && RDMA_PS_IB == %d", driver.PortSpaceTCP, driver.PortSpaceUDP, driver.PortSpaceIB)
	c.add("RDMA_UDP_QKEY == %d", driver.UDPQKey)
	c.verify(t)
}

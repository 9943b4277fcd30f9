package connecter_test

import (
	"context"
	"errors"
	"testing"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/connecter"
)

func TestAShortageOfDescriptorsIsNotTakenForAWrongZone(t *testing.T) {
	if !testbed.InOwnProcess(t) {
		return
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that nothing is dialed
	testbed.RequireShortageIsNamed(t, func() error {
		_, err := connecter.Dial(ctx, "[fe80::5%lo]:18515")
		if errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	})
}

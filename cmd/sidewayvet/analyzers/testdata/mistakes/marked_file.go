//sidewayvet:ignore badattribute This file is about refusals.

package mistakes

import "github.com/rdma/rdma/qpstate"

func markedFile(b qpstate.QueuePairAttribute) {
	b.Port(0) // want `dropped`
}

package mistakes

import "github.com/rdma/rdma/qpstate"

func markedLines(b qpstate.QueuePairAttribute) {
	b.Port(0) //sidewayvet:ignore Both mistakes are meant.
	b.Port(1) // want `dropped`

	//sidewayvet:ignore droppedsetter,badattribute
	b.Port(0)
	b.Port(1) // want `dropped`

	// sidewayvet:ignore droppedsetter The other is not meant.
	b.Port(0) // want `out of range`

	//sidewayvet:ignore badattribute It covers the whole statement,
	// and its reason may go on.
	_ = b.
		Port(0).
		RetryCount(8)

	//sidewayvet:ignored is no marker.
	b.Port(1) // want `dropped`
}

// markedFunction has a comment too.
//
//sidewayvet:ignore droppedsetter
func markedFunction(b qpstate.QueuePairAttribute) {
	b.Port(1)
	b.Port(0) // want `out of range`
}

func unmarkedFunction(b qpstate.QueuePairAttribute) {
	b.Port(1) // want `dropped`
}

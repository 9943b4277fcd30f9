package throttle

const (
	Slots    = slots
	SlowCall = slowCall
)

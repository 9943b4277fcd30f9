package rsocket

// ListenTCP is what a DualListener takes its TCP port with.
var ListenTCP = &listenTCP

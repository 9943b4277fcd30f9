package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// The table is one region that clients read: an index of slots, probed in turn from the key's
// hash, and behind it a log of entries that are never changed or freed.
//
//	slot:  offset (4 bytes), length (4); all zero if empty
//	entry: checksum of the rest (4), length of the key (2), key, value
const (
	tableSize = 4 << 20
	slots     = 4096
	slotSize  = 8
	indexSize = slots * slotSize

	entryHeader = 6
	maxKey      = 1<<16 - 1
)

var (
	errNotFound = errors.New("no such key")
	errFull     = errors.New("the table is full; restart the server")
	errTorn     = errors.New("an entry does not match its checksum")
)

func newEntry(key string, value []byte) ([]byte, error) {
	if len(key) > maxKey {
		return nil, fmt.Errorf("the key has %d bytes; the limit is %d", len(key), maxKey)
	}
	entry := binary.BigEndian.AppendUint16(make([]byte, 4), uint16(len(key)))
	entry = append(append(entry, key...), value...)
	binary.BigEndian.PutUint32(entry, crc32.ChecksumIEEE(entry[4:]))
	return entry, nil
}

func parseEntry(entry []byte) (key string, value []byte, err error) {
	if len(entry) < entryHeader || binary.BigEndian.Uint32(entry) != crc32.ChecksumIEEE(entry[4:]) {
		return "", nil, errTorn
	}
	end := entryHeader + int(binary.BigEndian.Uint16(entry[4:]))
	if end > len(entry) {
		return "", nil, errTorn
	}
	return string(entry[entryHeader:end]), entry[end:], nil
}

// reader returns a range of the table. For a client that is an RDMA read.
type reader func(offset, length int) ([]byte, error)

// find returns the offset of the key's slot, and its value. With errNotFound the slot is an empty one.
func (read reader) find(key string) (int, []byte, error) {
	first := int(crc32.ChecksumIEEE([]byte(key)) % slots)
	for i := range slots {
		at := (first + i) % slots * slotSize
		slot, err := read(at, slotSize)
		if err != nil {
			return 0, nil, err
		}
		offset := binary.BigEndian.Uint32(slot)
		length := binary.BigEndian.Uint32(slot[4:])
		switch {
		case length == 0:
			return at, nil, errNotFound
		case offset > tableSize || length > tableSize-offset:
			return 0, nil, errTorn
		}
		entry, err := read(int(offset), int(length))
		if err != nil {
			return 0, nil, err
		}
		found, value, err := parseEntry(entry)
		if err != nil || found == key {
			return at, value, err
		}
	}
	return 0, nil, errFull
}

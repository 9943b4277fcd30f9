// Package helper has functions whose source the checks cannot see.
package helper

func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func Take(...any) {}

func Maybe() bool { return true }

func Try() error { return nil }

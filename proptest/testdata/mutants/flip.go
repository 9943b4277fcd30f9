//go:build rxe

package qpstate

// Mutate replaces one rule of the table, or with nil removes its edge. It exists only in the overlay
// that the script beside it builds.
func Mutate(t Transport, from, to State, rule *Rule) (undo func()) {
	old := table[from][to]
	var changed *rules
	if rule != nil {
		changed = new(rules)
		if old != nil {
			*changed = *old
		}
		changed[t] = Rule{rule.Required &^ MaskState, rule.Optional &^ MaskState}
	}
	table[from][to] = changed
	return func() { table[from][to] = old }
}

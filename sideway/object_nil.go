package sideway

// Control calls reach their object through these, so that enter and close can answer for a nil pointer.

func (d *Device) object() *object {
	if d == nil {
		return nil
	}
	return &d.obj
}

func (pd *PD) object() *object {
	if pd == nil {
		return nil
	}
	return &pd.obj
}

func (mr *MR) object() *object {
	if mr == nil {
		return nil
	}
	return &mr.obj
}

func (mw *MW) object() *object {
	if mw == nil {
		return nil
	}
	return &mw.obj
}

func (a *AH) object() *object {
	if a == nil {
		return nil
	}
	return &a.obj
}

func (ch *CompletionChannel) object() *object {
	if ch == nil {
		return nil
	}
	return &ch.obj
}

func (cq *CQ) object() *object {
	if cq == nil {
		return nil
	}
	return &cq.obj
}

func (s *SRQ) object() *object {
	if s == nil {
		return nil
	}
	return &s.obj
}

func (qp *QP) object() *object {
	if qp == nil {
		return nil
	}
	return &qp.obj
}

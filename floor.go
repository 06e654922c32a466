package poolmgr

import "cmp"

func (m *manager) SetMinPods(fn Function, n int) error {
	if err := m.setFloor(&fn, n); err != nil {
		return functionError(fn.key(), err)
	}
	return nil
}

func (m *manager) setFloor(fn *Function, n int) error {
	if err := cmp.Or(fn.validate(), notNegative("the number of pods", n)); err != nil {
		return err
	}
	if fn.Mode == Stateful && n > 0 {
		return invalid("Function.Mode", "is Stateful, where a floor would replace a lost pod with a blank one")
	}
	m.lock()
	defer m.unlock()
	p, err := m.pool(fn.Environment)
	if err != nil {
		return err
	}
	if most := fn.limits().within(p.env).maxPods; n > most {
		return invalid("the number of pods", "is %d, above Function.MaxPods, %d", n, most)
	}
	if m.replicas != nil {
		return m.replicas.callers.setFloor(fn, n)
	}
	f, err := m.admit(fn, false)
	if err == nil && f.floor != n {
		f.review(n)
	}
	return err
}

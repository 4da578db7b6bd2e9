package pipeline

import (
	"cmp"
	"slices"
)

// A tick is the nominal length of a forward pass.
const tick = 1 << 30

// A spell is a task on the nominal timeline.
type spell struct {
	Task
	start, end int64
}

// A message is a result on its way to the next chunk, or to the one before.
type message struct {
	send, receive Task
	made          int64
}

// Calls lists, for each stage, the groups of tasks that are launched together: one piece of work, with
// the sends of what is already made, and the receives of what arrives before the work ends.
//
// The work is first played on a nominal timeline. Every stage then makes its transfers in the order in
// which their data is made there. That order is the same for all, so the earliest transfer left has
// both its ends ready, and no stage can wait for ever, whatever the work really takes.
func (s Shape) Calls() [][][]Task {
	spells, messages := s.play()
	slices.SortStableFunc(messages, func(a, b message) int {
		return cmp.Or(cmp.Compare(a.made, b.made), s.turn(a)-s.turn(b))
	})
	transfers := make([][]spell, s.Stages)
	for _, m := range messages {
		for _, t := range []Task{m.send, m.receive} {
			transfers[s.StageOf(t.Chunk)] = append(transfers[s.StageOf(t.Chunk)], spell{Task: t, start: m.made})
		}
	}
	calls := make([][][]Task, s.Stages)
	for stage := range calls {
		calls[stage] = group(spells[stage], transfers[stage])
	}
	return calls
}

// turn orders messages that are made at once: those of even stages go first, so that neighbours pair off
// and none waits for the whole line of stages before it.
func (s Shape) turn(m message) int {
	stage := s.StageOf(m.send.Chunk)
	return stage%2*s.Stages + stage
}

// group puts each transfer with the first piece of work that ends after its data is made. A receive
// that the work does not wait for comes after it: collectives start in launch order, so ahead of the work
// it could hold up the work's own.
func group(work, transfers []spell) (calls [][]Task) {
	takeBefore := func(call []Task, time int64) []Task {
		for ; len(transfers) > 0 && transfers[0].start < time; transfers = transfers[1:] {
			call = append(call, transfers[0].Task)
		}
		return call
	}
	for _, w := range work {
		call := append(takeBefore(nil, w.start+2), w.Task)
		calls = append(calls, takeBefore(call, w.end))
	}
	if last := takeBefore(nil, work[len(work)-1].end+1); last != nil {
		calls = append(calls, last)
	}
	return calls
}

// play starts each task as soon as its stage is free and its input has arrived.
func (s Shape) play() (spells [][]spell, messages []message) {
	spells = make([][]spell, s.Stages)
	left, free := make([][]Task, s.Stages), make([]int64, s.Stages)
	for stage := range left {
		left[stage] = s.work(stage)
	}
	arrivals := map[Task][]int64{}   // for the work that waits for them, in order
	turned := make([]bool, s.Stages) // whether a stage has had a gradient
	for runnable := []int{0}; len(runnable) > 0; runnable = runnable[1:] {
		for stage := runnable[0]; len(left[stage]) > 0; left[stage] = left[stage][1:] {
			t, start := left[stage][0], free[stage]
			if t.Kind == Forward && t.Chunk > 0 || t.Kind == Backward && t.Chunk < s.Chunks()-1 {
				if len(arrivals[t]) == 0 {
					break
				}
				ready := arrivals[t][0]
				if t.Kind == Backward && !turned[stage] {
					ready, turned[stage] = ready+s.firstGradientDelay(t), true
				}
				start, arrivals[t] = max(start, ready), arrivals[t][1:]
			}
			free[stage] = start + s.length(t)
			spells[stage] = append(spells[stage], spell{t, start, free[stage]})
			if m, sends := s.result(t); sends {
				m.made = free[stage]
				next := Task{t.Kind, m.receive.Chunk}
				messages, arrivals[next] = append(messages, m), append(arrivals[next], m.made+s.latency(t))
				runnable = append(runnable, s.StageOf(next.Chunk))
			}
		}
	}
	return spells, messages
}

func (s Shape) length(t Task) int64 {
	if t.Kind == Backward && !s.Defers(t.Chunk) {
		return 2 * tick
	}
	return tick
}

// latency is the nominal length of the transfer that follows some work: too little to change any order,
// but enough to leave a stage behind the one that feeds it, so that its next input arrives while it works.
// Plain 1F1B has no slack for that in both directions. A gradient there gives back what the activation
// took, which keeps the stages in step, and the calls of the steady state all alike.
func (s Shape) latency(t Task) int64 {
	if t.Kind == Backward && s.Schedule == OneForwardOneBackward && s.Interleave == 1 {
		return -1
	}
	return 1
}

// firstGradientDelay has the stages of interleaved 1F1B go forward and backward together, so that both ends of
// a transfer come to it at once, and one that blocks holds no stage up. The drain wins the time back.
func (s Shape) firstGradientDelay(t Task) int64 {
	if s.Schedule == OneForwardOneBackward && s.Interleave > 1 && s.StageOf(t.Chunk) < s.Stages-1 {
		return tick - s.latency(t)
	}
	return 0
}

// result is the message that a piece of work leads to, if any.
func (s Shape) result(t Task) (message, bool) {
	if t.Kind == Forward {
		return message{send: Task{SendOutput, t.Chunk}, receive: Task{ReceiveInput, t.Chunk + 1}}, t.Chunk+1 < s.Chunks()
	}
	return message{send: Task{SendGradient, t.Chunk}, receive: Task{ReceiveGradient, t.Chunk - 1}}, t.Kind == Backward && t.Chunk > 0
}

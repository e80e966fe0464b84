// Counts the pages that wait for each printer. The queues come from container/list.
// expect remedy: slice
package main

import "container/list"

type Job struct {
	pages, copies uint32
}

type Printer struct {
	queue list.List
	jobs  []Job
}

var printers [500]Printer

func prepare() {
	for i := uint32(0); i < 600_000; i++ {
		printer := &printers[nextRandom()%uint64(len(printers))]
		job := Job{pages: 1 + i%40, copies: 1 + i%3}
		if after {
			printer.jobs = append(printer.jobs, job)
		} else {
			printer.queue.PushBack(job)
		}
	}
}

func (p *Printer) backlog() (pages uint64) {
	if after {
		for _, job := range p.jobs {
			pages += uint64(job.pages * job.copies)
		}
		return pages
	}
	for e := p.queue.Front(); e != nil; e = e.Next() { // expect: pointer_chasing
		job := e.Value.(Job) // expect: pointer_chasing
		pages += uint64(job.pages * job.copies)
	}
	return pages
}

func pass() (total uint64) {
	for i := range printers {
		total += printers[i].backlog()
	}
	return total
}

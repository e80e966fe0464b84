/* Latency probes: timed reads in the timer's handler, from which timer/waiting/ estimates waiting.
 *
 * A probe reads two lines of one page, half a page apart, and then the second again. The first read
 * pays for any TLB miss and the second does not. The third is sure to hit the cache, and so measures
 * the overhead of the timing itself.
 *
 * A near probe reads the sample's own address, and also checks whether another CPU is writing to
 * its cache line. A late probe reads an address that the same thread used at the same instruction,
 * long enough ago that this use no longer keeps the line in the caches.
 */

#define LATE_NS 200000000
#define NEAR_BYTES 256
#define LINE_BYTES 64
#define PAST_ACCESS_SLOTS (NEED_probe ? 1 << 16 : 1)
#define THREAD_SLOTS (NEED_thread_samples ? 1 << 14 : 1)

struct past_access {
	u64 address;
	u32 site; /* a hash of the thread and the instruction */
	u32 time; /* in units of 1024 ns */
};

struct unreported {
	u64 thread, nanoseconds;
};

/* Other CPUs may write a slot while we read it. That costs a probe, and can do no harm, since each
 * address is checked before it is read. */
BPF_ARRAY(past_accesses, struct past_access, PAST_ACCESS_SLOTS);
BPF_ARRAY(unreported_samples, struct unreported, THREAD_SLOTS);

static struct unreported *unreported_of_thread(void)
{
	u64 thread = bpf_get_current_pid_tgid();
	u32 at = (u32)thread % THREAD_SLOTS;
	struct unreported *slot = unreported_samples.lookup(&at);

	if (slot && slot->thread != thread)
		*slot = (struct unreported){thread, 0};
	return slot;
}

/* Many samples are dropped, but each stands for CPU time, which the thread's next stored sample
 * reports. Time is summed instead of a count, because the period can grow in between. */
static void count_thread_sample(struct sample *s)
{
	struct unreported *slot = NEED_thread_samples ? unreported_of_thread() : NULL;

	if (slot)
		slot->nanoseconds += s->period;
}

static void report_thread_samples(struct sample *s)
{
	struct unreported *slot = NEED_thread_samples ? unreported_of_thread() : NULL;

	if (slot) {
		s->thread_samples = (slot->nanoseconds + s->period / 2) / s->period;
		slot->nanoseconds = 0;
	}
}

/* Stores the sample's address for a future late probe. Returns the address that it replaces, if
 * that is from the same thread and instruction (its site) and is old enough, and otherwise NA. */
static u64 exchange_past_address(struct sample *s, u32 random)
{
	u64 hash = hash_combine(hash_combine(0, bpf_get_current_pid_tgid()), s->ip);
	/* A site has 256 slots. Low ones are favoured, so that a rarely sampled site revisits them. */
	u32 at = ((hash >> 32) + (random % 256 >> (random >> 8) % 8)) % PAST_ACCESS_SLOTS;
	u32 site = hash, now = s->time >> 10;
	struct past_access *slot = past_accesses.lookup(&at);

	if (!slot)
		return NA;

	struct past_access old = *slot;

	if (old.site == site && now - old.time < LATE_NS >> 10)
		return NA;
	*slot = (struct past_access){s->addr, site, now};
	return old.site == site ? old.address : NA;
}

static u64 saturate_u16(u64 nanoseconds)
{
	return nanoseconds < 0xffff ? nanoseconds : 0xffff;
}

static u64 hash_cache_line(u64 line)
{
	u64 hash = 0, word;

#pragma unroll
	for (int offset = 0; offset < LINE_BYTES; offset += sizeof(word)) {
		if (bpf_probe_read_user(&word, sizeof(word), (void *)(line + offset)))
			return NA;
		hash = hash_combine(hash, word);
	}
	return hash;
}

/* The sampled thread is interrupted meanwhile, so only another CPU can change the line. */
static bool line_changes(u64 address)
{
	u64 line = address - address % LINE_BYTES;
	u64 before = hash_cache_line(line), after = hash_cache_line(line);

	return before != after && before != NA && after != NA;
}

static void time_reads(struct invocation *inv, struct sample *s, u64 address, u64 flags)
{
	struct control *control = inv->control;
	struct page_info page = timed_page_walk(control, address, flags & PROBE_LATE);

	if (!is_normal_ram(control, page) || !IS_RAM(page.phys_addr))
		return;

	/* A word at an aligned address lies within the page, and so does its neighbour. */
	u64 aligned = address & ~7ULL, word;
	u64 first = flags & PROBE_NEIGHBOUR_FIRST ? aligned ^ SMALL_PAGE / 2 : aligned;
	u64 second = first ^ SMALL_PAGE / 2;
	u64 code = CTX_FIELD(inv->ctx, INSTRUCTION_POINTER) & ~7ULL;
	u64 began, after_first, after_second, after_third;
	long failed;

	/* This code has often left the caches since the last sample, and fetching it would be timed
	 * too. So a warm-up round first reads the user's code, which is known to be cached. */
#pragma nounroll
	for (u64 is_real = 0; is_real < 2; is_real++) {
		asm volatile("" : "+r"(is_real)); /* Stops the compiler from unrolling the loop. */

		void *one = (void *)(is_real ? first : code), *other = (void *)(is_real ? second : code);

		began = bpf_ktime_get_ns();
		failed = bpf_probe_read_user(&word, sizeof(word), one);
		after_first = bpf_ktime_get_ns();
		failed |= bpf_probe_read_user(&word, sizeof(word), other);
		after_second = bpf_ktime_get_ns();
		failed |= bpf_probe_read_user(&word, sizeof(word), other);
		after_third = bpf_ktime_get_ns();
	}
	if (failed)
		return;
	/* In a list whose nodes lie in order, the prefetchers find the next one. */
	if (word != second && word - second + NEAR_BYTES <= 2 * NEAR_BYTES)
		flags |= PROBE_POINTS_NEAR;
	if (!(flags & PROBE_LATE) && line_changes(address))
		flags |= PROBE_CHANGED;
	s->probe_addr = aligned | flags;
	s->probe = saturate_u16(after_first - began) | saturate_u16(after_second - after_first) << 16 |
		   saturate_u16(after_third - after_second) << 32 | saturate_u16(page.entry_ns) << 48;
}

/* Only the timer has probes, and it keeps only samples of user code. */
static void probe(struct invocation *inv, struct sample *s)
{
	if (!NEED_probe || s->addr == NA || in_kernel(CTX_FIELD(inv->ctx, INSTRUCTION_POINTER)))
		return;

	u32 random = bpf_get_prandom_u32();
	u64 flags = random & PROBE_NEIGHBOUR_FIRST, address = s->addr;

	/* Half of the samples try for a late probe, and a quarter make a near one. */
	if (random >> 31) {
		flags |= PROBE_LATE;
		address = exchange_past_address(s, random >> 8);
	} else if (random >> 30) {
		return;
	}
	if (address != NA)
		time_reads(inv, s, address, flags);
}

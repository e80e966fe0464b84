/* The uprobes on an allocator's functions, which fill the table of blocks.c.
 *
 * Each probe's cookie says what its function does. A block leaves the table before the allocator
 * gets it back, and enters once the allocator has given it out, so it never has two owners.
 */

#define REGISTER(ctx, name) (*(volatile u64 *)((char *)(ctx) + (name)))
#define FIRST_ARGUMENT OFFSET(pt_regs, di)
#define SECOND_ARGUMENT OFFSET(pt_regs, si)
#define THIRD_ARGUMENT OFFSET(pt_regs, dx)
#define FOURTH_ARGUMENT OFFSET(pt_regs, cx)
#define RESULT OFFSET(pt_regs, ax)
#define STACK_POINTER OFFSET(pt_regs, sp)
#define FRAME_POINTER OFFSET(pt_regs, bp)

#define MMAP_FIXED 0x10
#define ALREADY_THERE 17 /* EEXIST */
#define LARGEST_BLOCK (1ULL << 56)
#define DEEPEST_NESTING (64 << 10) /* bytes of stack between an allocator's entry and its calls */
#define MAX_UNMAPPED 3		   /* adjacent mappings that one munmap is followed through */
#define OWNER_FRAMES 20
#define HINTS (1 << 16)
#define TIMED_ONE_IN 61
#define LONGEST_RUN_NS 20000 /* A longer one was preempted. */

/* Old releases of bcc have no name for this helper. */
static u64 (*attach_cookie)(void *ctx) = (void *)174;

/* The outermost call of the allocator that a thread is in. */
struct call {
	u64 sp;		    /* at its entry; 0 once it has returned */
	u64 return_address; /* 0 where a return probe has replaced it */
	u64 action, size, origin;
	u64 copied_at;	  /* when its stack went up unfinished; otherwise 0 */
	u64 out;	  /* where posix_memalign puts the address */
	struct block old; /* what it resizes, to be put back if it fails */
	u64 next_action, released, released_length; /* scratch for enter() */
};

BPF_F_TABLE("hash", u64, struct call, calls, MAX_THREADS, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u64, struct origin, origins, MAX_ORIGINS, BPF_F_NO_PREALLOC);
BPF_ARRAY(level_hints, u64, HINTS); /* by a hash of an address, the level of its latest block */

/* An atomic OR, spelled as fetch_and_increment() is. */
static void set_bits(u64 *word, u64 bits)
{
	asm volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n"
		     ".set .Lnumber_of_r\\n, \\n\n"
		     ".endr\n"
		     ".byte 0xdb\n" /* BPF_STX | BPF_ATOMIC | BPF_DW */
		     ".byte .Lnumber_of_%[bits] * 16 + .Lnumber_of_%[word]\n"
		     ".short 0\n"
		     ".long 0x40\n" /* BPF_OR */
		     :
		     : [bits] "r"(bits), [word] "r"(word)
		     : "memory");
}

static u64 *hint_for(u64 address)
{
	u32 at = (hash_combine(0, address) >> 32) % HINTS;

	return level_hints.lookup(&at);
}

static u64 user_word(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

static u64 whole_pages(u64 length)
{
	return length + SMALL_PAGE - 1 & -SMALL_PAGE;
}

static long shelve(struct process *process, u64 shelf, struct block *block, u64 flags)
{
	u64 level = level_of(block->size);
	struct block_key key = {shelf, cell_of(block->start, level)};

	if (!(process->layers[0].levels & level))
		set_bits(&process->layers[0].levels, level);
	if (flags == BPF_NOEXIST)
		return blocks.insert(&key, block);
	return blocks.update(&key, block);
}

static void add_block(struct process *process, struct probe_counts *counts, u64 start, u64 size,
		      u64 origin)
{
	struct block block = {start, size, origin, bpf_ktime_get_ns(), NA};
	u64 *hint = hint_for(start);

	if (hint)
		*hint = level_of(size);
	if (shelve(process, LIVE_SHELF(process->layers[0].space), &block, BPF_ANY)) {
		ADD(counts->blocks_past_cap, 1);
		ADD(counts->bytes_past_cap, size);
	}
}

static void remove_block(struct process *process, struct search *search)
{
	struct block *block = &search->found;
	struct block_key key = {search->shelf, cell_of(block->start, level_of(block->size))};
	u64 space = process->layers[0].space;
	bool is_own = search->shelf == LIVE_SHELF(space);

	if (!is_own || block->born < process->forked) {
		block->freed = bpf_ktime_get_ns();

		long error = shelve(process, FREED_SHELF(space), block, BPF_NOEXIST);

		/* With no room to say that this one is gone, no inherited block can be trusted. */
		if (error && error != -ALREADY_THERE && !is_own)
			process->shelves = 1;
	}
	if (is_own)
		blocks.delete(&key);
}

/* Nearly every free finds its block at the first try. */
static bool find_by_hint(struct process *process, struct search *search)
{
	u64 *hint = hint_for(search->address);

	if (!hint || !search->is_start)
		return false;
	search_level(search, LIVE_SHELF(process->layers[0].space), *hint, NA);
	return search->found.size && search->found.start == search->address;
}

/* Forgets the block that starts at `address`; or, given a length, all of that range. */
static void release(struct process *process, struct probe_counts *counts, u64 address, u64 length,
		    struct block *old)
{
	struct search search = {.address = address, .is_start = !length};
	u64 end = address + length;

	if (find_by_hint(process, &search)) {
		remove_block(process, &search);
		__builtin_memcpy(old, &search.found, sizeof(*old));
		return;
	}
#pragma nounroll
	for (int i = 0; i < MAX_UNMAPPED; i++) {
		if (!find_block(process, &search))
			return;
		remove_block(process, &search);
		__builtin_memcpy(old, &search.found, sizeof(*old));
		if (search.is_start)
			return;

		u64 start = search.found.start, stop = start + search.found.size;

		if (start < address)
			add_block(process, counts, start, address - start, search.found.origin);
		if (stop > end)
			add_block(process, counts, end, stop - end, search.found.origin);
		search.address = whole_pages(stop);
		if (search.address >= end)
			return;
	}
}

/* A call stack, in the code that the process has loaded now. */
static u64 origin_of(void *ctx, struct process *process, struct probe_counts *counts,
		     struct call *call)
{
	u64 stack = user_stack(ctx, REGISTER(ctx, INSTRUCTION_POINTER), call->sp,
			       REGISTER(ctx, FRAME_POINTER), OWNER_FRAMES);
	u64 id = hash_combine(hash_combine(0, stack), process->era) >> 1;

	if (stack != NA && origins.lookup(&id))
		return id;

	struct origin origin = {stack, bpf_ktime_get_ns(), call->action};

	/* A stack that lacked rules went up as a copy. Until Python has supplied them, so would that
	 * of each further call, and a loop would soon fill the ring. */
	if (stack != NA && stack & IS_COPY)
		call->copied_at = origin.time;

	if (stack != NA && !origins.update(&id, &origin))
		return id;
	ADD(counts->blocks_without_stack, 1);
	return NA;
}

static struct call *own_call(void)
{
	u64 thread = bpf_get_current_pid_tgid();
	struct call *call = calls.lookup(&thread);

	if (call)
		return call;

	struct call none = {};

	calls.update(&thread, &none);
	return calls.lookup(&thread);
}

/* Whether the allocator is calling itself, or mmap. */
static bool is_nested(struct call *call, u64 sp)
{
	if (call->sp - sp > DEEPEST_NESTING)
		return false;
	if (!call->return_address)
		return true;
	/* An exception may have ended the call. Its return address does not last long then. */
	return sp < call->sp && user_word(call->sp) == call->return_address;
}

static u64 size_asked(void *ctx, u64 action)
{
	u64 first = REGISTER(ctx, FIRST_ARGUMENT), second = REGISTER(ctx, SECOND_ARGUMENT);
	u64 third = REGISTER(ctx, THIRD_ARGUMENT);

	if (action == MALLOC)
		return first;
	if (action == CALLOC)
		return first * second;
	if (action == REALLOCARRAY)
		return second * third;
	if (action == POSIX_MEMALIGN || action == MREMAP)
		return third;
	return second;
}

static void enter(void *ctx, struct process *process, struct probe_counts *counts)
{
	u64 cookie = attach_cookie(ctx), action = cookie & ~ENDS_AT_EXIT;
	u64 sp = REGISTER(ctx, STACK_POINTER), address = REGISTER(ctx, FIRST_ARGUMENT), length = 0;
	struct call *call = own_call();

	if (!call)
		return;

	/* A free is never passed over, as a block that outlives its own would get a wrong name. */
	bool only_releases = action == FREE || action == MUNMAP;

	if (!only_releases && is_nested(call, sp))
		return;
	ADD(counts->calls, 1);
	if (action == MUNMAP || action == MREMAP ||
	    (action == MMAP && REGISTER(ctx, FOURTH_ARGUMENT) & MMAP_FIXED)) {
		length = whole_pages(REGISTER(ctx, SECOND_ARGUMENT));
		if (!length || address % SMALL_PAGE)
			address = 0;
	} else if (action != FREE && action != REALLOC && action != REALLOCARRAY &&
		   action != XALLOCX) {
		address = 0;
	}

	struct block old = {};

	/* Through memory, so that the verifier forgets which action led here. */
	ONCE(call->next_action) = cookie;
	ONCE(call->released) = address;
	ONCE(call->released_length) = length;
	if (ONCE(call->released))
		release(process, counts, ONCE(call->released), ONCE(call->released_length), &old);
	cookie = ONCE(call->next_action);
	action = cookie & ~ENDS_AT_EXIT;
	if (action == FREE || action == MUNMAP)
		return;
	__builtin_memcpy(&call->old, &old, sizeof(old));
	call->sp = sp;
	call->return_address = cookie & ENDS_AT_EXIT ? user_word(sp) : 0;
	call->action = action;
	call->out = REGISTER(ctx, FIRST_ARGUMENT);
	call->size = size_asked(ctx, action);
	call->copied_at = 0;
	if (NEED_alloc_origin && ONCE(call->size) - MIN_BLOCK_SIZE < LARGEST_BLOCK)
		call->origin = origin_of(ctx, process, counts, call);
}

static void leave(void *ctx, struct process *process, struct probe_counts *counts)
{
	u64 thread = bpf_get_current_pid_tgid(), sp = REGISTER(ctx, STACK_POINTER);
	struct call *call = calls.lookup(&thread);

	/* A return probe fires after the return address has been popped, an exit's before. */
	if (!call || call->sp != (attach_cookie(ctx) & ENDS_AT_EXIT ? sp : sp - 8))
		return;
	call->sp = 0;

	u64 action = call->action, start = REGISTER(ctx, RESULT), size = call->size;

	if (action == POSIX_MEMALIGN)
		start = (u32)start ? 0 : user_word(call->out);
	if (action == XALLOCX) { /* It resizes in place, and returns the size that it reached. */
		if (call->old.size)
			add_block(process, counts, call->old.start, start, call->old.origin);
	} else if (!start || start == NA) {
		if (call->old.size && size && action != MMAP) /* A realloc to 0 bytes is a free. */
			add_block(process, counts, call->old.start, call->old.size, call->old.origin);
	} else if (size - MIN_BLOCK_SIZE < LARGEST_BLOCK) {
		ADD(counts->blocks, 1);
		add_block(process, counts, start, size, call->origin);
	}
}

/* A newborn that is seen at work ran before it had probes, and may have freed any block that it
 * inherited. */
static void notice_late_child(struct process *process, struct probe_counts *counts)
{
	if (process->stage != NEWBORN)
		return;
	if (process->shelves > 1)
		ADD(counts->late_children, 1);
	process->shelves = 1;
	process->stage = WATCHED;
}

static int on_probe(void *ctx, bool is_entry)
{
	u64 pid = current_pid();
	struct process *process = processes.lookup(&pid);
	struct probe_counts *counts = own_probe_counts();

	if (!process || !counts || process->stage == IGNORED)
		return 0;
	notice_late_child(process, counts);
	ADD(counts->hits, 1);

	u64 began = counts->hits % TIMED_ONE_IN ? process->zero : bpf_ktime_get_ns();

	if (is_entry)
		enter(ctx, process, counts);
	else
		leave(ctx, process, counts);

	u64 took = began ? bpf_ktime_get_ns() - began : NA;

	if (took < LONGEST_RUN_NS) {
		ADD(counts->timed_hits, 1);
		ADD(counts->timed_ns, took);
	}
	return 0;
}

int on_allocator_entry(void *ctx)
{
	return on_probe(ctx, true);
}

/* This one may sleep. */
int on_allocator_return(void *ctx)
{
	on_probe(ctx, false);

	u64 thread = bpf_get_current_pid_tgid();
	struct call *call = calls.lookup(&thread);
	struct lineage *lineage = the_lineage();

	if (NEED_alloc_origin && call && call->copied_at && !call->sp && lineage) {
		u64 copied_at = call->copied_at;

		call->copied_at = 0;
		hold_until(lineage, &lineage->stacks_read_at, copied_at, REGISTER(ctx, STACK_POINTER));
	}
	return 0;
}

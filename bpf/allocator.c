/* The uprobes on an allocator's functions, which fill the table in blocks.c.
 *
 * An entry probe reads the arguments and the call stack, and an exit probe reads the result. Both
 * are ordinary uprobes: a return probe would replace the return address, which breaks programs that
 * switch, move or walk their stacks. Each probe's cookie tells the program where its values are;
 * allocations/probe_points.py computes the cookies.
 *
 * A block leaves the table before the allocator gets it back, and enters the table only once the
 * allocator has chosen it, so an address never has two owners.
 */

#define MMAP_FIXED 0x10
#define ALREADY_THERE 17 /* EEXIST */
#define LARGEST_BLOCK (1ULL << 56)
#define LONGEST_STRING (16 << 20)
#define DEEPEST_NESTING (12 << 10) /* bytes of stack between an allocator's entry and its calls */
#define MAX_UNMAPPED 3		   /* adjacent mappings that one munmap is followed through */
#define MAX_SUSPENDED_CALLS 4096
#define MAX_PENDING_COPIES 96 /* of stacks; twice as many of the largest fit in their ring buffer */
#define EARLY_COPIES 64
#define HINTS (1 << 16)
#define TIMED_ONE_IN 61
#define LONGEST_RUN_NS 20000 /* A run of a program that takes longer was preempted. */

/* A call of an allocating function, from its entry probe to its exit probe. */
struct allocator_call {
	u64 sp; /* at its entry, where it identifies the call; 0 once it has returned */
	u64 ip, return_address;
	u64 operation, family, size, origin;
	u64 result_at;	  /* where a function such as posix_memalign stores the address, or 0 */
	struct block old; /* the block that it resizes, which is restored if it fails */
};

struct probed_thread {
	struct allocator_call call; /* the outermost one that is in progress */
	u64 operands[8];	    /* 0, 1 and the arguments; an entry cookie holds indexes of these */
	/* Values pass through these, so that the verifier can merge the paths that computed them. */
	u64 released, released_length;
};

struct call_key {
	u64 pid, sp;
};

BPF_F_TABLE("hash", u64, struct probed_thread, probed_threads, MAX_THREADS, BPF_F_NO_PREALLOC);
BPF_ARRAY(blank_threads, struct probed_thread, 1); /* The BPF stack has no room for one. */
/* Calls whose thread has switched to another stack, as a fiber's does. They may never return. */
BPF_TABLE("lru_hash", struct call_key, struct allocator_call, suspended_calls, MAX_SUSPENDED_CALLS);
BPF_F_TABLE("hash", u64, struct origin, origins, MAX_ORIGINS, BPF_F_NO_PREALLOC);
BPF_ARRAY(size_class_hints, u64, HINTS); /* the class of the latest block, by a hash of its start */

/* An atomic OR. It is written as bytes for the same reason as fetch_and_increment(). */
static void atomic_set_bits(u64 *word, u64 bits)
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

static u64 *size_class_hint(u64 address)
{
	u32 at = (hash_combine(0, address) >> 32) % HINTS;

	return size_class_hints.lookup(&at);
}

static u64 read_user_u64(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

static u64 round_up_to_page(u64 length)
{
	return length + SMALL_PAGE - 1 & -SMALL_PAGE;
}

static long store_block(struct process *process, u64 partition, struct block *block, u64 flags)
{
	u64 size_class = size_class_of(block->size);
	struct block_key key = {partition, cell_of(block->start, size_class)};

	if (!(process->layers[0].size_classes & size_class))
		atomic_set_bits(&process->layers[0].size_classes, size_class);
	if (flags == BPF_NOEXIST)
		return blocks.insert(&key, block);
	return blocks.update(&key, block);
}

static void add_block(struct process *process, struct probe_counts *counts, u64 start, u64 size,
		      u64 origin, u64 family)
{
	struct block block = {start, size, origin, family, bpf_ktime_get_ns(), NA};
	u64 *hint = size_class_hint(start);

	if (hint)
		*hint = size_class_of(size);
	if (store_block(process, LIVE_PARTITION(process->layers[0].space), &block, BPF_ANY)) {
		ADD(counts->blocks_past_cap, 1);
		ADD(counts->bytes_past_cap, size);
	}
}

/* Removes the block that a search found. One that is shared across a fork leaves a tombstone. */
static void remove_block(struct process *process, struct block_search *search)
{
	struct block *block = &search->found;
	struct block_key key = {search->partition, cell_of(block->start, size_class_of(block->size))};
	u64 space = process->layers[0].space;
	bool is_own = search->partition == LIVE_PARTITION(space);

	if (!is_own || block->allocated_at < process->forked_at) {
		block->freed_at = bpf_ktime_get_ns();

		long error = store_block(process, FREED_PARTITION(space), block, BPF_NOEXIST);

		/* If there is no room for a tombstone, no inherited block can be trusted. */
		if (error && error != -ALREADY_THERE && !is_own)
			process->partitions = 1;
	}
	if (is_own)
		blocks.delete(&key);
}

/* The fast path, on which nearly every free finds its block with one lookup. */
static bool find_by_hint(struct process *process, struct block_search *search)
{
	u64 *hint = size_class_hint(search->address);

	if (!hint || !search->exact)
		return false;
	search_size_class(search, LIVE_PARTITION(process->layers[0].space), *hint, NA);
	return search->found.size && search->found.start == search->address;
}

/* Removes the block that starts at `address`, or with a length, every part of a block in that
 * range. The last block that was removed is copied to `old`. */
static void release(struct process *process, struct probe_counts *counts, u64 address, u64 length,
		    struct block *old)
{
	struct block_search search = {.address = address, .exact = !length};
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
		if (search.exact)
			return;

		u64 start = old->start, stop = start + old->size;

		if (start < address)
			add_block(process, counts, start, address - start, old->origin, old->family);
		if (stop > end)
			add_block(process, counts, end, stop - end, old->origin, old->family);
		search.address = round_up_to_page(stop);
		if (search.address >= end)
			return;
	}
}

/* Returns the id of the call's origin: its stack, in the code that the process has loaded now.
 *
 * Unwinding starts in the caller, so the allocator itself needs no unwind tables. musl has none. */
static u64 record_origin(void *ctx, struct process *process, struct probe_counts *counts,
			 struct allocator_call *call)
{
	u64 stack = user_stack(ctx, call->return_address - 1, call->sp + 8, REGISTER(ctx, RBP),
			       ORIGIN_FRAMES);
	u64 id = hash_combine(hash_combine(hash_combine(0, stack), call->return_address), process->code_changed_at) >> 1;

	if (stack != NA && origins.lookup(&id))
		return id;

	struct origin origin = {stack, call->return_address, bpf_ktime_get_ns(), attach_cookie(ctx)};
	struct follower_state *follower = get_follower();

	/* A stack that lacks unwind rules is sent as a copy. Until Python has supplied the rules,
	 * each further call sends one too, so they are counted to keep a loop from filling the ring. */
	if (stack != NA && stack & IS_COPY && follower) {
		process->stack_copied_at = origin.time;
		ADD(follower->pending_copies, 1);
		ADD(follower->all_copies, 1);
	}
	if (stack != NA && !origins.update(&id, &origin))
		return id;
	ADD(counts->blocks_without_stack, 1);
	return NA;
}

static struct probed_thread *get_or_add_thread(void)
{
	u64 id = bpf_get_current_pid_tgid();
	struct probed_thread *thread = probed_threads.lookup(&id);

	if (thread)
		return thread;

	u32 zero = 0;
	struct probed_thread *blank = blank_threads.lookup(&zero);

	if (!blank)
		return NULL;
	probed_threads.update(&id, blank);
	return probed_threads.lookup(&id);
}

/* Whether a function was reached from the call in progress, by a call or a tail call, as when
 * malloc calls mmap. If an exception has ended that call, its return address is soon overwritten. */
static bool is_nested(struct allocator_call *call, u64 ip, u64 sp)
{
	if (call->sp - sp > DEEPEST_NESTING || (sp == call->sp && ip == call->ip))
		return false;
	return read_user_u64(call->sp) == call->return_address;
}

static struct entry_cookie entry_cookie_of(void *ctx)
{
	union {
		u64 word;
		struct entry_cookie members;
	} cookie = {attach_cookie(ctx)};

	return cookie.members;
}

/* Removes what a call gives back to the allocator. This is done for nested calls too, because a
 * block that outlived its release would give a wrong name to the next one at its address. */
static void release_argument(void *ctx, struct process *process, struct probe_counts *counts,
			     struct probed_thread *thread, struct block *old)
{
	struct entry_cookie cookie = entry_cookie_of(ctx);
	u64 address = thread->operands[cookie.block % 8], length = 0;

	if (cookie.operation == OP_FREE_ARENA)
		process->arena_freed_at = bpf_ktime_get_ns();
	if (cookie.by_reference)
		address = cookie.operation == OP_REALLOCATE ? read_user_u64(address) : 0;
	if (cookie.family == FAMILY_MAPPING) {
		length = round_up_to_page(REGISTER(ctx, ARGUMENT_2));
		if (!length || address % SMALL_PAGE ||
		    (cookie.operation == OP_ALLOCATE && !(REGISTER(ctx, ARGUMENT_4) & MMAP_FIXED)))
			address = 0;
	}
	ONCE(thread->released) = address;
	ONCE(thread->released_length) = length;
	if (ONCE(thread->released))
		release(process, counts, ONCE(thread->released), ONCE(thread->released_length), old);
}

static void enter_call(void *ctx, struct process *process, struct probe_counts *counts)
{
	struct probed_thread *thread = get_or_add_thread();
	struct block old = {};

	if (!thread)
		return;
	thread->operands[1] = 1;
	thread->operands[2] = REGISTER(ctx, ARGUMENT_1);
	thread->operands[3] = REGISTER(ctx, ARGUMENT_2);
	thread->operands[4] = REGISTER(ctx, ARGUMENT_3);
	thread->operands[5] = REGISTER(ctx, ARGUMENT_4);
	release_argument(ctx, process, counts, thread, &old);

	struct entry_cookie cookie = entry_cookie_of(ctx);
	struct allocator_call *call = &thread->call;
	u64 ip = REGISTER(ctx, RIP), sp = REGISTER(ctx, RSP);

	if (cookie.operation <= OP_FREE_ARENA) {
		ADD(counts->calls, 1);
		return;
	}
	if (is_nested(call, ip, sp))
		return;
	if (call->sp && call->sp != sp) {
		struct call_key key = {current_pid(), call->sp};

		suspended_calls.update(&key, call);
	}
	ADD(counts->calls, 1);
	ADD(counts->entries, 1);
	__builtin_memcpy(&call->old, &old, sizeof(old));
	call->ip = ip;
	call->sp = sp;
	call->return_address = read_user_u64(sp);
	call->operation = cookie.operation;
	call->family = cookie.family;
	call->result_at = thread->operands[cookie.block % 8] * cookie.by_reference;
	call->size = thread->operands[cookie.size % 8] * thread->operands[cookie.count % 8];
	if (cookie.operation == OP_DUPLICATE)
		call->size = MIN_BLOCK_SIZE; /* The true size is known only at the exit. */
	if (NEED_alloc_origin && ONCE(call->size) - MIN_BLOCK_SIZE < LARGEST_BLOCK)
		call->origin = record_origin(ctx, process, counts, call);
}

/* Whether an x86 condition code holds for the flags. An odd code is the negation of the even code
 * before it. */
static bool condition_holds(u64 code, u64 flags)
{
	u64 carry = flags & 1, parity = flags >> 2 & 1, zero = flags >> 6 & 1, sign = flags >> 7 & 1;
	u64 overflow = flags >> 11 & 1, less = sign ^ overflow;
	u64 truth = overflow | carry << 1 | zero << 2 | (carry | zero) << 3 | sign << 4 |
		    parity << 5 | less << 6 | (less | zero) << 7 | 1 << CONDITION_ALWAYS / 2;

	return (truth >> code / 2 % 16 ^ code) & 1;
}

static void finish_call(struct process *process, struct probe_counts *counts,
			struct allocator_call *call, u64 start)
{
	struct block *old = &call->old;
	struct ballast *scratch = get_ballast();
	u64 size = call->size;

	call->sp = 0;
	ADD(counts->exits, 1);
	if (call->result_at) /* The function itself returns an error number. */
		start = (u32)start ? 0 : read_user_u64(call->result_at);
	if (call->operation == OP_DUPLICATE && scratch)
		size = bpf_probe_read_user_str(scratch, LONGEST_STRING, (void *)start);
	if (call->operation == OP_RESIZE) { /* It returns the size that it reached. */
		if (old->size)
			add_block(process, counts, old->start, start, old->origin, old->family);
	} else if (!start || start == NA) {
		/* A realloc that fails keeps its block, but one to 0 bytes has freed it. */
		if (old->size && size && call->operation == OP_REALLOCATE)
			add_block(process, counts, old->start, old->size, old->origin, old->family);
	} else if (size - MIN_BLOCK_SIZE < LARGEST_BLOCK) {
		ADD(counts->blocks, 1);
		add_block(process, counts, start, size, call->origin, call->family);
	}
}

/* An exit probe may be on the last branch before a `ret`. Its cookie gives the condition under
 * which that branch leads to the `ret`, and the registers from which RSP and RAX will be set. */
static void exit_call(void *ctx, struct process *process, struct probe_counts *counts)
{
	union {
		u64 word;
		struct exit_cookie members;
	} cookie = {attach_cookie(ctx)};

	if (!condition_holds(cookie.members.condition, REGISTER(ctx, RFLAGS)))
		return;

	u64 id = bpf_get_current_pid_tgid();
	u64 sp = read_kernel_u64((u64)ctx + 8 * cookie.members.sp_slot) + cookie.members.sp_offset;
	u64 result = read_kernel_u64((u64)ctx + 8 * cookie.members.result_slot) + cookie.members.result_offset;
	struct probed_thread *thread = probed_threads.lookup(&id);

	if (thread && thread->call.sp == sp) {
		finish_call(process, counts, &thread->call, result);
		return;
	}

	struct call_key key = {current_pid(), sp};
	struct allocator_call *call = suspended_calls.lookup(&key);

	if (!call)
		return;
	if (call->return_address == read_user_u64(sp))
		finish_call(process, counts, call, result);
	suspended_calls.delete(&key);
}

/* A child that is seen running before Python has confirmed its probes may already have freed any
 * block that it inherited, so it loses them all. */
static void check_for_late_child(struct process *process, struct probe_counts *counts)
{
	if (process->stage != STAGE_UNPROBED)
		return;
	if (process->partitions > 1)
		ADD(counts->late_children, 1);
	process->partitions = 1;
	process->stage = STAGE_TRACKED;
}

/* Runs either probe, and times one run in TIMED_ONE_IN. Returns the process if it is tracked. */
static struct process *on_allocator_probe(void *ctx, bool is_entry)
{
	u64 pid = current_pid();
	struct process *process = processes.lookup(&pid);
	struct probe_counts *counts = this_cpu_probe_counts();

	if (!process || !counts || process->stage == STAGE_IGNORED)
		return NULL;
	/* An exit may be in code that fork calls too, as musl's __syscall_ret is. */
	if (is_entry)
		check_for_late_child(process, counts);
	ADD(counts->hits, 1);

	u64 began = counts->hits % TIMED_ONE_IN ? process->zero : bpf_ktime_get_ns();

	if (is_entry)
		enter_call(ctx, process, counts);
	else
		exit_call(ctx, process, counts);

	u64 took = began ? bpf_ktime_get_ns() - began : NA;

	if (took < LONGEST_RUN_NS) {
		ADD(counts->timed_hits, 1);
		ADD(counts->timed_ns, took);
	}
	return process;
}

int on_allocator_entry(void *ctx)
{
	on_allocator_probe(ctx, true);
	return 0;
}

/* This program is sleepable, so that it can hold the thread while Python unwinds copies of stacks.
 *
 * Python does that fastest in batches. But the timer's first samples wait meanwhile, and lose their
 * blocks if the target runs on and frees them. So the early copies, which are all that a small
 * program sends, are each waited for. */
int on_allocator_exit(void *ctx)
{
	struct process *process = on_allocator_probe(ctx, false);
	struct follower_state *follower = get_follower();

	if (!process || !follower)
		return 0;

	u64 allowed = follower->all_copies > EARLY_COPIES ? MAX_PENDING_COPIES : 0;

	catch_up(ctx, follower, process, follower->pending_copies > allowed);
	return 0;
}

/* Sends call stacks to user space.
 *
 * A sample carries only the id of its stack, which is a hash of the frames. The frames themselves
 * are sent once, the first time that the id is seen. sampled_stack() and user_stack() are defined
 * in unwind.c or in frame_pointers.c, whichever this kernel supports.
 */

#define PF_KTHREAD 0x200000
#define REMEMBERED (TAKES_STACKS ? 1 << 16 : 1) /* entries in the cache of ids that were sent */
#define STACK_ROOM 256 /* frames; a power of two, so that a mask bounds the depth */
#define IS_COPY (1ULL << 62) /* set in the id of a stack that was sent as raw memory to unwind */

BPF_ARRAY(stacks_sent, u64, REMEMBERED);
BPF_PERF_OUTPUT(stacks);

static u64 sampled_stack(struct invocation *inv, bool kernel);

/* A uprobe's program can be preempted, and bpf_perf_event_output() is not safe against that before
 * commit f2c67a3e60d1 (Linux 6.5). So uprobes send their stacks and stack copies through a BPF ring
 * buffer. They ask for that by passing a NULL context to the functions that send. */
#if NEED_alloc_origin
BPF_RINGBUF_OUTPUT(uprobe_stacks, UPROBE_STACK_PAGES);

static long submit_from_uprobe(void *message, u64 size)
{
	return uprobe_stacks.ringbuf_output(message, size, 0);
}
#else
#define submit_from_uprobe(message, size) (-1)
#endif

static void add_frame(struct stack *stack, u64 address)
{
	stack->frames[ONCE(stack->depth)++ % STACK_ROOM] = address;
}

/* Starts a stack, with the kernel's frames if `kernel`. Returns false if they cannot be read. */
static bool add_kernel_frames(void *ctx, struct stack *stack, bool kernel)
{
	s64 size = kernel ? bpf_get_stack(ctx, stack->frames, MAX_FRAMES * 8, 0) : 0;

	ONCE(stack->depth) = size / 8ULL;
	return size >= 0;
}

/* Whether a task has an address space. A kernel thread has none. An exiting task's is being
 * unmapped, and reading its stack has crashed arm64 machines (commit 4f6fc7821283). */
static bool has_memory(u64 task)
{
	return read_kernel_u64(task + OFFSET(task_struct, mm));
}

/* Appends the user frames that the kernel finds by following frame pointers. */
static void add_frames_by_pointers(void *ctx, struct stack *stack, u32 limit)
{
	/* The depth is reloaded and masked, as older verifiers lose the bounds of a copied register. */
	u64 *next = &stack->frames[ONCE(stack->depth) & MAX_FRAMES];
	s64 size = bpf_get_stack(ctx, next, limit * 8, BPF_F_USER_STACK);

	if (size > 0)
		ONCE(stack->depth) += size / 8ULL;
}

/* Sends a stack unless it has been sent before. Returns its id, or NA if it is empty or the buffer
 * is full. `ctx` is NULL in a uprobe. */
static u64 send_frames(void *ctx, struct stack *stack)
{
	/* Reloading the depth lets the verifier merge the paths that led here. */
	u64 hash = ONCE(stack->depth);

	if (!hash)
		return NA;
#pragma nounroll
	for (u32 i = 0; i < STACK_ROOM - 1 && i < ONCE(stack->depth); i++)
		hash = hash_combine(hash, stack->frames[i]);
	hash &= ~IS_COPY;
	stack->id = hash;

	u32 slot = hash % REMEMBERED;
	u64 *sent = stacks_sent.lookup(&slot);
	u64 size = 16 + 8 * (ONCE(stack->depth) % STACK_ROOM);

	if (!sent)
		return NA;
	if (*sent == hash)
		return hash;
	if (NEED_alloc_origin && !ctx ? submit_from_uprobe(stack, size)
				      : stacks.perf_submit(ctx, stack, size))
		return NA;
	*sent = hash;
	return hash;
}

/* A language runtime finds the program's own line without the native stack. */
static void read_stack(struct invocation *inv, struct sample *s)
{
	if (NEED_frames && (SHOWS_STACKS || !NEED_runtime_code || s->runtime_code == NA))
		s->frames = sampled_stack(inv, in_kernel(s->ip));
}

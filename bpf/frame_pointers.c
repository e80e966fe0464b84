/* User stacks as the kernel finds them, by frame pointers, where unwind.c does not work. */

BPF_PERCPU_ARRAY(stack_scratch, struct stack, 2); /* for samples, and for probes */
BPF_PERCPU_ARRAY(scratch_users, u64, 1);	  /* of the second: one probe can preempt another */

static u64 sampled_stack(struct invocation *inv, bool kernel)
{
	u32 zero = 0;
	struct stack *stack = stack_scratch.lookup(&zero);

	if (!stack || !add_kernel_frames(inv->ctx, stack, kernel))
		return NA;
	if (has_memory(bpf_get_current_task()))
		add_frames_by_pointers(inv->ctx, stack, MAX_FRAMES);
	return send_frames(inv->ctx, stack);
}

/* The kernel starts from the probe's own registers. */
static u64 user_stack(void *ctx, u64 ip, u64 sp, u64 bp, u32 limit)
{
	u32 zero = 0, one = 1;
	struct stack *stack = stack_scratch.lookup(&one);
	u64 *users = scratch_users.lookup(&zero);

	if (!stack || !users || fetch_and_increment(users))
		return NA;
	stack->depth = 0;
	add_frames_by_pointers(ctx, stack, limit);

	u64 id = send_frames(NULL, stack);

	ONCE(*users) = 0;
	return id;
}

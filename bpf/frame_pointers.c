/* User stacks from the kernel's own frame-pointer walk. This file replaces unwind.c where that
 * cannot work: on arm64, and before Linux 6.1. */

BPF_PERCPU_ARRAY(stack_scratch, struct stack, 2); /* one for samples and one for uprobes */
BPF_PERCPU_ARRAY(scratch_users, u64, 1);	  /* a lock on the second, as uprobes are preemptible */

/* Returns the id of a sample's stack, or NA. */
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

/* Returns the id of a uprobe's stack, or NA. The kernel starts from the probe's own registers, so
 * `ip`, `sp` and `bp` are not used. */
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

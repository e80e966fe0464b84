/* Tracks which tasks belong to a target that was given by id or launched as a command.
 *
 * Events that sample a whole CPU need this to select the target's samples, and fatal_signals.c to
 * select its deaths. Each task id in our pid namespace has a role. capture/target/membership.py
 * assigns roles to the existing tasks, and on_new_task() to each later one before it first runs. So
 * a child remains a member after its parent exits, and an unrelated task that reuses a member's id
 * does not become one.
 */

#define PF_FORKNOEXEC 0x40 /* in a task's flags until its first exec */

SHARED_ARRAY(roles, struct role_page, TARGET_HAS_IDS ? ROLE_PAGES : 1);

static u8 *role_slot(u32 id)
{
	u32 at = id / ROLES_PER_PAGE;
	struct role_page *page = roles.lookup(&at);

	return page ? &page->roles[id % ROLES_PER_PAGE] : NULL;
}

static bool is_member(u64 task, u32 pid, u32 tid)
{
	u8 *process = role_slot(pid), *thread = role_slot(tid);

	if (!process || !thread)
		return false;
	if (*process == AWAITING_EXEC) {
		u32 flags = read_kernel_u32(group_leader(task) + OFFSET(task_struct, flags));

		return !(flags & PF_FORKNOEXEC);
	}
	return *process == WHOLE_PROCESS || *thread == ONE_THREAD;
}

static bool is_non_target_task(void)
{
	return FILTER_BY_ID && !is_member(bpf_get_current_task(), current_pid(), current_tid());
}

/* Runs at the tracepoint task_newtask, in the parent. */
int on_new_task(void *ctx)
{
	if (!TARGET_HAS_IDS)
		return 0;

	u64 task = CTX_FIELD(ctx, 0);
	u32 id = task_id(task);
	u8 *parent = role_slot(current_pid()), *child = role_slot(id);

	if (!id || !parent || !child)
		return 0;
	if (task == group_leader(task) && (*parent == WHOLE_PROCESS || *parent == AWAITING_EXEC))
		*child = WHOLE_PROCESS;
	else
		*child = NOT_TARGET; /* A new thread is covered by the role of its process. */
	return 0;
}

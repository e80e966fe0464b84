/* Picking a target's tasks out of everybody's, for events that sample a whole CPU.
 *
 * Each task id of our pid namespace has a role. capture/family.py gives roles to the tasks that
 * exist. Every later task gets its own at birth, before it runs. So a child stays a member when
 * its parent dies, and a stranger that reuses a member's id does not become one.
 */

#define PF_FORKNOEXEC 0x40 /* in a task's flags until its first exec */

SHARED_ARRAY(roles, struct role_page, TARGET_HAS_IDS ? ROLE_PAGES : 1);

static u8 *role_of(u32 id)
{
	u32 at = id / ROLES_PER_PAGE;
	struct role_page *page = roles.lookup(&at);

	return page ? &page->roles[id % ROLES_PER_PAGE] : NULL;
}

static bool is_member(u64 task, u32 pid, u32 tid)
{
	u8 *process = role_of(pid), *thread = role_of(tid);

	if (!process || !thread)
		return false;
	if (*process == LAUNCHED)
		return !(peek32(leader_of(task) + OFFSET(task_struct, flags)) & PF_FORKNOEXEC);
	return *process == WHOLE_PROCESS || *thread == ONE_THREAD;
}

static bool is_stranger(void)
{
	return PICKS_BY_ID && !is_member(bpf_get_current_task(), current_pid(), current_tid());
}

/* The tracepoint task_newtask, which runs in the parent. */
int on_birth(void *ctx)
{
	if (!TARGET_HAS_IDS)
		return 0;

	u64 task = PUBLIC(ctx, 0);
	u32 id = id_of(task);
	u8 *parent = role_of(current_pid()), *child = role_of(id);

	if (!id || !parent || !child)
		return 0;
	if (task == leader_of(task) && (*parent == WHOLE_PROCESS || *parent == LAUNCHED))
		*child = WHOLE_PROCESS;
	else
		*child = STRANGER; /* A thread goes by the role of its process. */
	return 0;
}

/* Notifies Python of what a probed thread is doing, and holds the thread until Python responds.
 *
 * A held thread busy-waits in a sleepable program, with a timeout. It is never stopped by a signal,
 * because its parent would see the stop, and it would stay stopped if memtrace were killed.
 */

#define WAIT_ROUNDS 500
#define BALLAST_STEP (64 << 10) /* Each round copies this many more bytes than the one before. */

#define REGISTER(ctx, name) (*(volatile u64 *)((char *)(ctx) + OFFSET_OF_##name))
#define OFFSET_OF_ARGUMENT_1 OFFSET(pt_regs, di)
#define OFFSET_OF_ARGUMENT_2 OFFSET(pt_regs, si)
#define OFFSET_OF_ARGUMENT_3 OFFSET(pt_regs, dx)
#define OFFSET_OF_ARGUMENT_4 OFFSET(pt_regs, cx)
#define OFFSET_OF_RIP OFFSET(pt_regs, ip)
#define OFFSET_OF_RSP OFFSET(pt_regs, sp)
#define OFFSET_OF_RBP OFFSET(pt_regs, bp)
#define OFFSET_OF_RFLAGS OFFSET(pt_regs, flags)

/* Old releases of bcc have no names for these helpers. */
static void *(*current_task_btf)(void) = (void *)158;
static u64 (*attach_cookie)(void *ctx) = (void *)174;
static long (*copy_from_user_task)(void *to, u32 size, u64 from, void *task, u64 flags) = (void *)191;

/* Memory that is copied onto itself, only to take time. */
struct ballast {
	char bytes[WAIT_ROUNDS * BALLAST_STEP];
};

BPF_ARRAY(ballasts, struct ballast, 1);
SHARED_ARRAY(follower_states, struct follower_state, 1);
BPF_RINGBUF_OUTPUT(notifications, NOTIFICATION_PAGES);

static struct follower_state *get_follower(void)
{
	u32 zero = 0;

	return follower_states.lookup(&zero);
}

static struct ballast *get_ballast(void)
{
	u32 zero = 0;

	return ballasts.lookup(&zero);
}

/* BPF cannot sleep for a given time, and the verifier allows few rounds of a loop, so the late
 * rounds must be slow enough to fill the timeout on a fast CPU. The copy from user memory lets
 * other tasks run, even on a kernel that is not preemptible. */
static void delay(void *ctx, struct ballast *ballast, u32 size)
{
#pragma unroll
	for (int i = 0; i < 3; i++)
		bpf_probe_read_kernel(ballast, size, ballast);
	copy_from_user_task(ballast, 1, REGISTER(ctx, RSP), current_task_btf(), 0);
}

/* Waits until a word that Python writes has reached a value, or until the timeout. */
static void hold_until(void *ctx, struct follower_state *follower, u64 *word, u64 value)
{
	struct ballast *ballast = get_ballast();
	u64 began = bpf_ktime_get_ns();

	if (!ballast || !ONCE(follower->may_hold) || ONCE(*word) >= value)
		return;
#pragma nounroll
	for (int i = 0; i < WAIT_ROUNDS; i++) {
		if (ONCE(*word) >= value || bpf_ktime_get_ns() - began > HOLD_TIMEOUT_NS)
			break;
		delay(ctx, ballast, (i + 1) * BALLAST_STEP);
	}
	ADD(follower->held_ns, bpf_ktime_get_ns() - began);
}

/* A nonzero ticket asks for a reply. Returns nonzero if the ring buffer is full. */
static long notify(u64 pid, u64 event, u64 ticket, u64 argument)
{
	struct notification notification = {pid, current_tid(), event, ticket, argument};

	return notifications.ringbuf_output(&notification, sizeof(notification), 0);
}

/* Python replies with twice the ticket, plus 1 if the process has its probes. This returns that
 * last bit, or NA if no reply came in time. */
static u64 notify_and_wait(void *ctx, struct follower_state *follower, u64 event)
{
	u64 ticket = fetch_and_increment(&follower->next_ticket);
	u64 *reply = &follower->replies[ticket % MAX_HELD_THREADS];

	if (!notify(current_pid(), event, ticket, REGISTER(ctx, ARGUMENT_1)))
		hold_until(ctx, follower, reply, 2 * ticket);
	if (ONCE(*reply) < 2 * ticket)
		return NA;
	return ONCE(*reply) == 2 * ticket + 1;
}

/* Lets Python catch up with a process: with code that it may have patched, or else, if
 * `wait_for_stacks`, with the copies of its stacks that are waiting to be unwound. */
static void catch_up(void *ctx, struct follower_state *follower, struct process *process,
		     bool wait_for_stacks)
{
	if (process->may_be_patched) {
		process->may_be_patched = 0;
		notify_and_wait(ctx, follower, NOTIFY_PATCHING);
	} else if (wait_for_stacks) {
		hold_until(ctx, follower, &follower->stacks_read_at, process->stack_copied_at);
	}
}

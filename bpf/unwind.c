/* User stacks on x86-64, by the rules that Python takes from .eh_frame.
 *
 * The rules come a page of code at a time. A stack that needs a page that is not here yet goes up
 * as a copy, and Python finishes it and supplies the page. So does every sample's stack where the
 * verifier would give up on the loop over its frames. unwind/walk.py mirrors unwind_frame().
 *
 * All that lasts from frame to frame is in `struct unwinding`, so that the verifier sees the same
 * state at the top of the loop, however it got there.
 */

#define CS_64_BIT 0x33
#define RED_ZONE 128 /* bytes below the stack pointer that are still the function's */
#define SCRATCHES 2  /* A uprobe's program can be interrupted or preempted by another. */
#define SHORT_LOOP 20 /* frames that any verifier can check one by one */
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

SHARED_ARRAY(unwinder_controls, struct unwinder_control, 1);
SHARED_ARRAY(unwind_rules, struct rule, MAX_RULES);
SHARED_ARRAY(code_pages, struct code_page, CODE_PAGES);
SHARED_ARRAY(page_buckets, struct page_bucket, PAGE_BUCKETS);
BPF_ARRAY(unwindings, struct unwinding, SCRATCHES * CPU_LIMIT);
BPF_PERF_OUTPUT(stack_copies);

enum progress { GOES_ON, IS_WHOLE, IS_CUT, NEEDS_PYTHON };

/* Where the kernel sees a page of the task, or 0 unless that is ordinary RAM. Reading it there
 * takes no lock, so it is safe on top of kernel code too, and the direct map leaves devices out.
 *
 * This is walk() and is_ordinary() without branches. Once it has ended, `table` is 0. */
static u64 kernel_view(struct control *control, u64 address)
{
	u64 is_users = mask_if_less(address, 1ULL << (control->levels * 9 + 11));
	u64 table = current_pgd() & is_users, view = 0;

#pragma unroll
	for (int level = 5; level > 0; level--) {
		u64 size = 1ULL << (3 + 9 * level);
		u64 entry = read_kernel_u64(table + address / size % 512 * 8);
		u64 frame = entry & control->address_mask;
		u64 is_there = mask_if_less(~entry & (ENTRY_PRESENT | ENTRY_USER), 1);
		u64 is_last = level == 1 ? NA : level <= 3 ? mask_if_less(~entry & ENTRY_HUGE, 1) : 0;
		u64 special_bits = entry & (ENTRY_UNCACHED | ENTRY_PAT(level) | ENTRY_SPECIAL);
		u64 page = frame & -size | address % size & -SMALL_PAGE;
		u64 next = if_in_ram(control, control->direct_map + frame) & is_there & ~is_last;
		u64 is_skipped = level == 5 ? mask_if_less(control->levels, 5) : 0;

		if (level <= 3)
			view |= control->direct_map + page & is_there & is_last & mask_if_less(special_bits, 1);
		table = table & is_skipped | next & ~is_skipped;
	}
	return if_in_ram(control, view);
}

/* A frame's saved registers lie together, so the stack is read a few words at a time. */
static u64 stack_word(struct control *control, struct unwinding *u, u64 address)
{
	u64 start = address & -sizeof(u->window);

	if (!LIKELY(ONCE(u->window_start) == start)) {
		if (!LIKELY((ONCE(u->window_start) ^ start) < SMALL_PAGE))
			ONCE(u->stack_view) = kernel_view(control, start);
		ONCE(u->window_start) = start;
		/* Where there is no view, the read fails and leaves zeros. */
		bpf_probe_read_kernel(u->window, sizeof(u->window),
				      (void *)ONCE(u->stack_view) + start % SMALL_PAGE);
	}
	if (!LIKELY(ONCE(u->stack_view) && address % 8 == 0))
		return UNKNOWN_VALUE;
	return u->window[address % sizeof(u->window) / 8];
}

static u64 value_at(struct control *control, struct unwinding *u, struct place *place)
{
	u64 value = u->copy.registers[place->base % REGISTER_SLOTS] + place->offset;

	return place->loads ? stack_word(control, u, value) + place->addend : value;
}

/* The number of the rule at an offset of a file, or NA if its page is not here. */
static u64 rule_number(struct unwinding *u, u64 file, u64 offset)
{
	u64 key = hash_combine(file, offset / SMALL_PAGE) | 1;
	u32 at = (key >> 32) % PAGE_BUCKETS;
	struct page_bucket *bucket = page_buckets.lookup(&at);

	u->copy.page_key = key;
	u->copy.offset = offset;
	if (!bucket)
		return NA;
#pragma unroll
	for (int way = 0; way < PAGE_WAYS; way++) {
		at = ONCE(bucket->slots[way]);

		struct code_page *page = code_pages.lookup(&at);

		if (LIKELY(page && ONCE(page->key) == key)) {
			u64 number = ONCE(page->rules[offset % SMALL_PAGE]);

			/* Python clears the key before it rewrites a page. */
			return LIKELY(ONCE(page->key) == key) ? number : NA;
		}
	}
	return NA;
}

/* The same, from a small table where it can be: between two samples, the large ones go cold. Each
 * entry is the top of a hash, with the number in its low bits. */
static u64 recent_rule_number(struct unwinding *u, u64 file, u64 offset)
{
	u64 hash = hash_combine(hash_combine(file, offset), 0), *entry = &u->recent_rules[hash % RECENT_RULES];

	if (LIKELY((*entry ^ hash) < MAX_RULES))
		return *entry % MAX_RULES;

	u64 number = rule_number(u, file, offset);

	if (number != NA)
		*entry = hash & -MAX_RULES | number;
	return number;
}

/* Makes `u->mapping` the one that holds an address. Stacks often go to and fro between two. */
static bool enter_mapping(struct control *control, struct unwinding *u, u64 ip)
{
	if (LIKELY(ip - u->mapping.start < u->mapping.size))
		return true;

	struct mapping left = u->mapping;

	u->mapping = u->earlier_mapping;
	u->earlier_mapping = left;
	return LIKELY(ip - u->mapping.start < u->mapping.size) ||
	       find_mapping(control, &u->mapping, u->node, ip);
}

static enum progress follow_rule(struct control *control, struct unwinding *u, struct rule *rule)
{
	u64 *registers = u->copy.registers;
	u64 kind = rule->kind, sp = registers[SLOT_SP], bp = registers[SLOT_BP];

	if (kind == RULE_ENTRY || (kind == RULE_GO && !bp))
		return IS_WHOLE;
	if (kind == RULE_NONE || (kind == RULE_FRAME_POINTER && bp - sp > LARGEST_FRAME))
		return IS_CUT;
	/* The first place is the CFA, from which the others can start. */
#pragma nounroll
	for (int i = 0; i < PLACES; i++)
		registers[SLOT_CFA + i] = value_at(control, u, &rule->places[i]);
	if (rule->kind == RULE_CALL && registers[SLOT_CFA] < registers[SLOT_SP])
		return IS_CUT;
#pragma unroll
	for (int i = 0; i < SLOT_IP; i++)
		ONCE(registers[i]) = UNKNOWN_VALUE;
	registers[SLOT_SP] = registers[SLOT_CFA];
	registers[SLOT_BP] = registers[SLOT_CALLERS_BP];
	registers[SLOT_BX] = registers[SLOT_CALLERS_BX];
	/* A call can be its function's last instruction, so its own last byte stands for it. */
	registers[SLOT_IP] = registers[SLOT_RETURN] - (rule->kind != RULE_SIGNAL);
	return GOES_ON;
}

/* Adds the frame that the registers describe, and leaves them describing its caller. */
static enum progress unwind_frame(struct control *control, struct unwinding *u, u32 limit)
{
	struct mapping *code = &u->mapping;
	u64 ip = u->copy.registers[SLOT_IP];

	if (!enter_mapping(control, u, ip) || !code->is_code)
		return IS_CUT;
	if (ONCE(u->copy.frames_left) != limit)
		add_frame(&u->stack, ip + 1);

	u64 number = JIT_RULE;

	if (LIKELY(code->key))
		number = recent_rule_number(u, code->key, ip - code->start + code->offset);
	if (number == NA)
		return NEEDS_PYTHON;

	u32 at = number;
	struct rule *rule = unwind_rules.lookup(&at);

	return rule ? follow_rule(control, u, rule) : IS_CUT;
}

/* A register's value if it points into the copy. Otherwise no rule can make use of it. */
static u64 if_in_copy(struct stack_copy *copy, u64 value)
{
	return value - copy->start < copy->size ? value : !value;
}

/* Equal for copies that give the same stack, so that a loop that faults does not fill the ring. */
static u64 hash_copy(struct unwinding *u)
{
	struct stack_copy *copy = &u->copy;
	u64 hash = hash_combine(hash_combine(copy->inner_frames, copy->page_key), current_image());

	hash = hash_combine(hash_combine(hash, copy->pid), copy->start);
	hash = hash_combine(hash, if_in_copy(copy, copy->registers[SLOT_BP]));
	ONCE(copy->id) = hash_combine(hash, if_in_copy(copy, copy->registers[SLOT_BX]));
	hash = ONCE(copy->id);
#pragma nounroll
	for (u64 at = RED_ZONE; at < COPIED_PAGES * SMALL_PAGE && at < ONCE(copy->size); at += 128) {
#pragma unroll
		for (int i = 0; i < 16; i++)
			hash = (hash ^ u->words[at / 8 + i]) * 0x9e3779b97f4a7c15ULL;
		hash ^= hash >> 29;
	}
	return hash;
}

/* Sends the frames so far, and the rest of the stack as it is. Returns the copy's id, or NA. */
static u64 send_copy(void *ctx, struct control *control, struct unwinding *u)
{
	struct stack_copy *copy = &u->copy;
	u64 sp = copy->registers[SLOT_SP];
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));
	u64 first_sp = read_kernel_u64(mm + OFFSET(mm_struct, start_stack));

	copy->inner_frames = send_frames(ctx, &u->stack);
	if (copy->inner_frames == NA || !find_mapping(control, &u->mapping, u->node, sp))
		return NA;

	u64 end = u->mapping.start + u->mapping.size;

	copy->start = sp - RED_ZONE & -8;
	copy->end = first_sp >= sp && first_sp < end ? first_sp + 8 : end;
	ONCE(copy->size) = 0;
#pragma nounroll
	for (int i = 0; i < COPIED_PAGES && copy->start + ONCE(copy->size) < copy->end; i++) {
		u64 view = kernel_view(control, copy->start + ONCE(copy->size));
		u64 size = ONCE(copy->size), skipped = (copy->start + size) % SMALL_PAGE;

		if (size > (COPIED_PAGES - 1) * SMALL_PAGE)
			return NA;
		/* Where there is no view, the read fails and leaves zeros. */
		bpf_probe_read_kernel(u->words + size / 8, SMALL_PAGE - skipped, (void *)view + skipped);
		ONCE(copy->size) = size + SMALL_PAGE - skipped;
	}
	if (copy->size > copy->end - copy->start)
		copy->size = copy->end - copy->start;
	copy->pid = current_pid();
	copy->time = bpf_ktime_get_ns();
	copy->id = hash_copy(u) | IS_COPY;

	u64 size = ONCE(copy->size);
	u32 slot = copy->id % REMEMBERED;
	u64 *sent = stacks_sent.lookup(&slot);

	if (!sent || size > COPIED_PAGES * SMALL_PAGE)
		return NA;
	size += sizeof(*copy);
	if (*sent != copy->id &&
	    (NEED_alloc_origin && !ctx ? submit_from_uprobe(copy, size) :
					 stack_copies.perf_submit(ctx, copy, size)))
		return NA;
	*sent = copy->id;
	return copy->id;
}

/* Adds the user frames, from the registers in `u`, to those that it has. */
static void unwind(struct control *control, struct unwinding *u, u32 limit)
{
	u->mapping.size = u->earlier_mapping.size = 0;
	u->window_start = NA;
	u->stack_view = 0;
	u->copy.registers[SLOT_UNKNOWN] = UNKNOWN_VALUE;
	u->copy.frames_left = limit;
	add_frame(&u->stack, u->copy.registers[SLOT_IP]);
	ONCE(u->progress) = NEEDS_PYTHON;
	if (!CHECKS_LONG_LOOPS && limit > SHORT_LOOP) {
		u->copy.offset = u->copy.page_key = NA; /* It asks for no page. */
		return;
	}
#pragma nounroll
	for (u32 i = 0; i < limit; i++) {
		ONCE(u->progress) = unwind_frame(control, u, limit);
		if (!LIKELY(ONCE(u->progress) == GOES_ON && --ONCE(u->copy.frames_left)))
			break;
	}
}

/* Sends the stack up, however far it got, and frees `u`. Returns its id, or NA. */
static u64 finish_stack(void *ctx, struct control *control, struct unwinding *u)
{
	u64 id = ONCE(u->progress) == NEEDS_PYTHON ? send_copy(ctx, control, u) : NA;

	if (id == NA) {
		if (ONCE(u->progress) != IS_WHOLE)
			add_frame(&u->stack, CUT_FRAME);
		id = send_frames(ctx, &u->stack);
	}
	ONCE(u->users) = 0;
	return id;
}

/* Room to work in, which the caller frees by clearing `users`. NULL if there is none. */
static struct unwinding *claim_scratch(void)
{
	u32 at = SCRATCHES * bpf_get_smp_processor_id();
	struct unwinding *u = unwindings.lookup(&at);

	if (u && !fetch_and_increment(&u->users))
		return u;
	at++;
	u = unwindings.lookup(&at);
	return u && !fetch_and_increment(&u->users) ? u : NULL;
}

static bool is_unwinder_proved(void)
{
	u32 zero = 0;
	struct unwinder_control *control = unwinder_controls.lookup(&zero);

	return control && control->is_proved;
}

/* The stack of a sample. The task's user registers are at the top of its kernel stack, whether it
 * was in the kernel already or this event brought it there. */
static u64 sampled_stack(struct invocation *inv, bool kernel)
{
	void *(*current_task_with_type)(void) = (void *)158;
	void *(*task_registers)(void *) = (void *)175;
	struct unwinding *u = claim_scratch();
	u64 task = bpf_get_current_task();

	if (!u)
		return NA;
	if (!add_kernel_frames(inv->ctx, &u->stack, kernel)) {
		ONCE(u->users) = 0;
		return NA;
	}

	u64 *registers = u->copy.registers;

	bpf_probe_read_kernel(registers, 8 * SLOT_CFA, task_registers(current_task_with_type()));
	ONCE(u->progress) = IS_WHOLE;
	if (registers[SLOT_IP] && !(read_kernel_u32(task + OFFSET(task_struct, flags)) & PF_KTHREAD)) {
		if (!has_memory(task))
			ONCE(u->progress) = IS_CUT;
		else if ((u16)registers[SLOT_CS] == CS_64_BIT && is_unwinder_proved())
			unwind(inv->control, u, MAX_FRAMES);
		else
			add_frames_by_pointers(inv->ctx, &u->stack, MAX_FRAMES);
	}
	return finish_stack(inv->ctx, inv->control, u);
}

/* The id of the user stack that starts at these registers, for any kind of program; or NA. */
static u64 user_stack(void *ctx, u64 ip, u64 sp, u64 bp, u32 limit)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);
	struct unwinding *u = control ? claim_scratch() : NULL;

	if (!u)
		return NA;
	u->stack.depth = 0;
#pragma unroll
	for (int i = 0; i < SLOT_IP; i++)
		ONCE(u->copy.registers[i]) = UNKNOWN_VALUE;
	u->copy.registers[SLOT_IP] = ip;
	u->copy.registers[SLOT_SP] = sp;
	u->copy.registers[SLOT_BP] = bp;
	ONCE(u->progress) = IS_WHOLE;
	if (is_unwinder_proved())
		unwind(control, u, limit);
	else
		add_frames_by_pointers(ctx, &u->stack, limit);
	return finish_stack(NULL, control, u);
}

/* unwind/live/unwinder.py runs this on its own mappings, to learn the keys of files. */
int identify_mapping(void *ctx)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);
	struct unwinder_control *asked = unwinder_controls.lookup(&zero);

	return control && asked && find_mapping(control, &asked->mapping, asked->node, asked->address);
}

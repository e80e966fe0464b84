/* The timer source: compute the data address from the interrupted code and its registers.
 *
 * Python decodes the code into recipes, and stores them under a hash of the code's bytes, so a
 * recipe can never be applied to different code. timer/recipe.py defines the constants and structs,
 * and has evaluate_recipe() in Python too. A sample that finds no recipe is sent to
 * timer/deferred.py.
 */

#define CODE_WINDOW (CODE_BLOCK + 2 * CODE_MARGIN)
#define USER_64_CS 0x33
#define USER_32_CS 0x23

SHARED_ARRAY(recipes, struct slot, RECIPE_SLOTS);
BPF_PERCPU_ARRAY(snapshots, struct snapshot, 1); /* Too large for the BPF stack. */
BPF_PERF_OUTPUT(deferred);

static void read_registers(void *ctx, struct snapshot *snapshot)
{
	u64 thread = bpf_get_current_task() + OFFSET(task_struct, thread);

#pragma unroll
	for (int i = 0; i < REG_FS; i++)
		snapshot->regs[i] = *(volatile u64 *)((char *)ctx + 8 * i);
	snapshot->regs[REG_FS] = read_kernel_u64(thread + OFFSET(thread_struct, fsbase));
	snapshot->regs[REG_GS] = read_kernel_u64(thread + OFFSET(thread_struct, gsbase));

	u64 flags = snapshot->regs[REG_FLAGS];

	/* From the lowest bit: CF, ZF, SF, OF and a random bit. */
	snapshot->flag_state = flags & 1 | flags >> 5 & 6 | flags >> 8 & 8 |
			       bpf_get_prandom_u32() & 16;
}

/* Copy the window of code around ip, and derive the key of its recipes. */
static void read_code(struct control *control, struct snapshot *snapshot, u64 ip)
{
	u64 block = ip - ip % CODE_BLOCK, first = block - CODE_MARGIN, last = first + CODE_WINDOW - 1;
	char *to = (char *)snapshot->code;
	u64 hash = 0;

	/* The block's own page is safe to read, since the CPU is executing it. A margin may lie on
	 * an adjacent page. If that is absent or is device memory, the margin is left as zeros. */
	bool starts_page = first / SMALL_PAGE != block / SMALL_PAGE;
	bool ends_page = last / SMALL_PAGE != block / SMALL_PAGE;

	if (!(starts_page || ends_page) || is_normal_ram_address(control, starts_page ? first : last)) {
		bpf_probe_read_user(to, CODE_WINDOW, (void *)first);
	} else if (starts_page) {
		__builtin_memset(snapshot->code, 0, CODE_MARGIN);
		bpf_probe_read_user(to + CODE_MARGIN, CODE_BLOCK + CODE_MARGIN, (void *)block);
	} else {
		bpf_probe_read_user(to, CODE_MARGIN + CODE_BLOCK, (void *)first);
		__builtin_memset(&snapshot->code[(CODE_MARGIN + CODE_BLOCK) / 8], 0, CODE_MARGIN);
	}
#pragma nounroll
	for (int i = 0; i < CODE_WINDOW / 8; i++)
		hash = hash_combine(hash, snapshot->code[i]);
	snapshot->key = hash - hash % CODE_BLOCK + ip % CODE_BLOCK;
}

/* Copy the recipe for the sample's key and flag state into the snapshot, if there is one. */
static bool find_recipe(struct snapshot *snapshot)
{
	u64 key = snapshot->key;

#pragma nounroll
	for (u32 way = 0; way < RECIPE_WAYS; way++) {
		u32 at = (key * 0x9e3779b97f4a7c15ULL >> 32) % (RECIPE_SLOTS - RECIPE_WAYS) + way;
		struct slot *slot = recipes.lookup(&at);

		if (!slot || ONCE(slot->key) != key)
			continue;
#pragma unroll
		for (int i = 0; i < sizeof(struct recipe) / 8; i++)
			((volatile u64 *)&snapshot->recipe)[i] = ((volatile u64 *)&slot->recipe)[i];
		/* Python clears the key before it rewrites a slot, so this detects a torn copy. */
		if (ONCE(slot->key) == key &&
		    ONCE(snapshot->recipe.flag_states) >> snapshot->flag_state & 1)
			return true;
	}
	return false;
}

/* Returns the data address, or NA if it cannot be computed or is not a user address. */
static u64 evaluate_recipe(struct control *control, struct snapshot *snapshot)
{
	u64 address = 0;

#pragma nounroll
	for (int i = 0; i < MAX_STEPS; i++) {
		struct step *step = &snapshot->recipe.steps[i];
		u64 reg = ONCE(step->reg), operation = ONCE(step->operation), loaded;

		if (operation == STEP_END || reg >= REGISTERS)
			break;

		u64 operand = snapshot->regs[reg] * step->scale + step->constant;
		u64 bits = operand & 63;

		if (operation == STEP_ADD)
			address += operand;
		else if (operation == STEP_MUL)
			address *= operand;
		else if (operation == STEP_AND)
			address &= operand;
		else if (operation == STEP_OR)
			address |= operand;
		else if (operation == STEP_XOR)
			address ^= operand;
		else if (operation == STEP_SHR)
			address >>= bits;
		else if (operation == STEP_ZERO_EXTEND)
			address = address << bits >> bits;
		else if (operation == STEP_SIGN_EXTEND)
			address = (s64)(address << bits) >> bits;
		else if (operation == STEP_REMAINDER && operand)
			address %= operand;
		else if (operation == STEP_LOAD && read_user_word(control, address, &loaded))
			address = loaded;
		else
			return NA;
	}
	return address >= LOWEST_ADDRESS && address < HIGHEST_ADDRESS ? address : NA;
}

/* Send the whole snapshot to Python, which decodes the code and finishes the sample. */
static enum disposition defer(struct invocation *inv, struct sample *s, struct snapshot *snapshot)
{
	/* Page tables may have changed by the time Python knows the address. But most addresses
	 * are on the page that some register points to, and those can be walked now. */
	if (NEED_phys_addr || NEED_page_size || NEED_folio_size) {
#pragma nounroll
		for (int i = 0; i < REG_FS; i++) {
			struct page_info page = page_walk(inv->control, snapshot->regs[i]);

			snapshot->pages[i].phys_addr = page.phys_addr;
			snapshot->pages[i].size = page.size;
			if (NEED_folio_size)
				snapshot->pages[i].folio_size = folio_size_of(inv->control, page);
		}
	}
	if (NEED_code_page_size)
		s->code_page_size = page_walk(inv->control, s->ip).size;
	read_stack(inv, s);
	__builtin_memcpy(&snapshot->sample, s, sizeof(*s));
	if (deferred.perf_submit(inv->ctx, snapshot, sizeof(*snapshot)))
		return RING_FULL;
	return DEFERRED;
}

/* Count a sample of kernel code, and keep its address by reservoir sampling: once the slots are
 * full, the n-th sample replaces a random one with a probability of slots / n. */
static void count_kernel_sample(struct counts *counts, u64 ip)
{
	u64 slots = sizeof(counts->kernel_ips) / sizeof(u64), slot = counts->in_kernel++;

	if (slot >= slots)
		slot = bpf_get_prandom_u32() % (slot + 1);
	asm volatile("" : "+r"(slot)); /* The verifier must see the check on this very register. */
	if (slot < slots)
		counts->kernel_ips[slot] = ip;
}

static enum disposition read_access(struct invocation *inv, struct sample *s)
{
	u32 zero = 0;
	struct snapshot *snapshot = snapshots.lookup(&zero);

	/* Skip memtrace itself: the work of decoding its samples would cause more samples. */
	if (EVENTS_PER_CPU && !FILTER_BY_ID && current_pid() == inv->control->own_pid)
		return FILTERED;
	if (in_kernel(s->ip))
		count_kernel_sample(inv->counts, s->ip);
	if ((u16)CTX_FIELD(inv->ctx, 8 * REG_CS) == USER_32_CS)
		inv->counts->in_32_bit_code++;
	/* Only 64-bit user code is decoded. This also avoids reading user memory when kernel code
	 * was interrupted, which can deadlock before commit d319f344561d. */
	if (!snapshot || (u16)CTX_FIELD(inv->ctx, 8 * REG_CS) != USER_64_CS)
		return NOT_MEMORY;

	s->local_weight = s->period;
	read_registers(inv->ctx, snapshot);
	read_code(inv->control, snapshot, s->ip);
	/* A failed read fills the window with zeros, whose hash is 0. */
	if (snapshot->key < CODE_BLOCK) {
		inv->counts->in_unreadable_code++;
		return NOT_MEMORY;
	}
	if (!find_recipe(snapshot))
		return defer(inv, s, snapshot);

	u64 kind = snapshot->recipe.kind;

	if (!kind)
		return NOT_MEMORY;
	s->ip += snapshot->recipe.distance;
	s->code_place = snapshot->key >> PLACE_BITS << PLACE_BITS |
			CODE_MARGIN + snapshot->key % CODE_BLOCK + snapshot->recipe.distance;
	s->data_src = BARE_DATA_SRC | kind & ~KIND_LOCKED | (kind & KIND_LOCKED ? DATA_SRC_LOCKED : 0);
	s->addr = evaluate_recipe(inv->control, snapshot);
	s->attribution_code = s->addr == NA ? ATTRIBUTION_UNKNOWN : snapshot->recipe.attribution;
	return COUNTED;
}

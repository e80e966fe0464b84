/* Physical addresses and page sizes.
 *
 * From Linux 6.3, perf fills them in before it runs the program. On older kernels, and for
 * addresses that the timer works out itself, the program walks the x86-64 page tables. It reads
 * them through the kernel's direct map, whose base capture/pagewalk.py supplies.
 */

#define ENTRY_PRESENT (1 << 0)
#define ENTRY_USER (1 << 2)
#define ENTRY_UNCACHED (3 << 3) /* write-through, or not cached at all */
#define ENTRY_HUGE (1 << 7)
#define ENTRY_SPECIAL (1 << 9) /* the shared zero page, or a device's memory */
/* The PAT bit, the third bit of the memory type, has a different position in a huge page's entry.
 */
#define ENTRY_PAT(level) ((level) == 1 ? 1 << 7 : 1 << 12)
#define SMALL_PAGE 4096

struct page_info {
	u64 phys_addr, size;
	u64 special_bits; /* 0 for a write-back user page with a frame of its own */
	u64 entry_ns; /* from a timed walk: how much longer than a cache hit the PTE's read took */
};

static u64 current_pgd(void)
{
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, active_mm));

	return read_kernel_u64(mm + OFFSET(mm_struct, pgd));
}

/* Read a page table entry twice, and report how much longer the first read took than the second. */
static u64 timed_read(u64 address, u64 *extra_ns)
{
	/* Touch another cache line of the same table first. That absorbs our own TLB miss on the
	 * direct map, which the processor's page walker does not have. */
	read_kernel_u64(address ^ SMALL_PAGE / 2);

	u64 start_time = bpf_ktime_get_ns(), value = read_kernel_u64(address);
	u64 mid_time = bpf_ktime_get_ns();

	read_kernel_u64(address);

	s64 extra = (mid_time - start_time) - (bpf_ktime_get_ns() - mid_time);

	*extra_ns = extra > 0 ? extra : 0;
	return value;
}

/* Translate an address of the current task. All members of the result are NA if it is not mapped,
 * or if the walk is turned off. Level 1 is the PTE. */
static struct page_info timed_page_walk(struct control *control, u64 address, bool timed)
{
	struct page_info none = {NA, NA, NA};
	u64 levels = control->levels, table = current_pgd();

	if (!levels || address == NA)
		return none;
	/* Reject an address that is not canonical. */
	if ((u64)(((s64)address >> (levels * 9 + 11)) + 1) > 1)
		return none;
#pragma unroll
	for (int level = 5; level > 0; level--) {
		if (level > levels)
			continue;

		u64 size = 1ULL << (3 + 9 * level);
		u64 at = table + address / size % 512 * 8, entry_ns = 0;
		u64 entry = timed && level == 1 ? timed_read(at, &entry_ns) : read_kernel_u64(at);
		u64 frame = entry & control->address_mask;

		if (!(entry & ENTRY_PRESENT))
			break;
		if (level == 1 || (level <= 3 && entry & ENTRY_HUGE)) {
			u64 phys_addr = frame & ~(size - 1) | address % size;
			u64 special_bits = entry & (ENTRY_UNCACHED | ENTRY_PAT(level) | ENTRY_SPECIAL);

			special_bits |= ~entry & ENTRY_USER;
			if (entry & ENTRY_SPECIAL)
				phys_addr = NA;
			return (struct page_info){phys_addr, size, special_bits, entry_ns};
		}
		/* A table that is freed concurrently can hold anything. Stay inside the direct map,
		 * because device registers are mapped beyond its end. */
		if (frame >= control->memory_end)
			break;
		table = control->direct_map + frame;
	}
	return none;
}

static struct page_info page_walk(struct control *control, u64 address)
{
	return timed_page_walk(control, address, false);
}

/* Whether a page is normal user RAM, so that reading it has no side effect and cannot stall. */
static bool is_normal_ram(struct control *control, struct page_info page)
{
	return !page.special_bits && page.phys_addr < control->memory_end;
}

static bool is_normal_ram_address(struct control *control, u64 address)
{
	return is_normal_ram(control, page_walk(control, address));
}

/* Read a word of user memory. Returns false, without reading, unless it lies within one page of
 * normal RAM. */
static bool read_user_word(struct control *control, u64 address, u64 *word)
{
	if (address % SMALL_PAGE > SMALL_PAGE - sizeof(*word) ||
	    !is_normal_ram_address(control, address))
		return false;
	return !bpf_probe_read_user(word, sizeof(*word), (void *)address);
}

/* Returns all ones if `a` is less than `b`, and otherwise 0. `b` must be below 2**63. */
static u64 mask_if_less(u64 a, u64 b)
{
	s64 difference = (a - b) & ~a;

	asm volatile("" : "+r"(difference)); /* Stops the compiler from using a branch. */
	difference >>= 63;
	asm volatile("" : "+r"(difference));
	return difference;
}

/* Returns the address if it is in the kernel's direct map of RAM, and otherwise 0, where a read
 * fails safely. A pointer from freed memory can be anything, even an address of a device. */
static u64 ram_or_null(struct control *control, u64 address)
{
	return address & mask_if_less(address - control->direct_map, control->memory_end);
}

/* Translates a user address to the address of its page in the kernel's direct map. Returns 0
 * unless the page is present and is normal cached RAM. Reading through the direct map takes no
 * lock, so it is safe even when kernel code was interrupted, and it cannot touch a device.
 *
 * This is page_walk() and is_normal_ram() without branches. After the last level, `table` is 0. */
static u64 direct_map_page(struct control *control, u64 address)
{
	u64 is_user = mask_if_less(address, 1ULL << (control->levels * 9 + 11));
	u64 table = current_pgd() & is_user, mapped = 0;

#pragma unroll
	for (int level = 5; level > 0; level--) {
		u64 size = 1ULL << (3 + 9 * level);
		u64 entry = read_kernel_u64(table + address / size % 512 * 8);
		u64 frame = entry & control->address_mask;
		u64 is_present = mask_if_less(~entry & (ENTRY_PRESENT | ENTRY_USER), 1);
		u64 is_leaf = level == 1 ? NA : level <= 3 ? mask_if_less(~entry & ENTRY_HUGE, 1) : 0;
		u64 special_bits = entry & (ENTRY_UNCACHED | ENTRY_PAT(level) | ENTRY_SPECIAL);
		u64 page = frame & -size | address % size & -SMALL_PAGE;
		u64 next = ram_or_null(control, control->direct_map + frame) & is_present & ~is_leaf;
		u64 is_skipped = level == 5 ? mask_if_less(control->levels, 5) : 0;

		if (level <= 3)
			mapped |= control->direct_map + page & is_present & is_leaf & mask_if_less(special_bits, 1);
		table = table & is_skipped | next & ~is_skipped;
	}
	return ram_or_null(control, mapped);
}

/* The self-test that capture/pagewalk.py runs. Its arguments are an address of that process and
 * the physical address that the walk must find for it. */
int check_page_walk(void *ctx)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);

	if (!(WALK_PAGES || NEED_folio_size || UNWINDS) || !control)
		return 0;
	return page_walk(control, CTX_FIELD(ctx, 0)).phys_addr == CTX_FIELD(ctx, 8);
}

static void read_pages(struct invocation *inv, struct sample *s)
{
	if (WALK_PAGES) {
		if (NEED_phys_addr || NEED_page_size) {
			struct page_info page = page_walk(inv->control, s->addr);

			s->phys_addr = page.phys_addr;
			s->page_size = page.size;
		}
		if (NEED_code_page_size)
			s->code_page_size = page_walk(inv->control, s->ip).size;
		return;
	}
	if (NEED_phys_addr)
		s->phys_addr = read_sample_data(inv, OFFSET(perf_sample_data, phys_addr));
	if (NEED_page_size)
		s->page_size = read_sample_data(inv, OFFSET(perf_sample_data, data_page_size));
	if (NEED_code_page_size)
		s->code_page_size = read_sample_data(inv, OFFSET(perf_sample_data, code_page_size));
}

/* Physical addresses and page sizes: the kernel's, or else from a walk of x86-64 page tables. */

#define ENTRY_PRESENT (1 << 0)
#define ENTRY_USER (1 << 2)
#define ENTRY_UNCACHED (3 << 3) /* write-through, or not cached at all */
#define ENTRY_HUGE (1 << 7)
#define ENTRY_SPECIAL (1 << 9) /* the shared zero page, or a device's memory */
/* A third bit of the caching type, which is elsewhere in a huge page's entry. */
#define ENTRY_PAT(level) ((level) == 1 ? 1 << 7 : 1 << 12)
#define SMALL_PAGE 4096

struct page_info {
	u64 phys_addr, size;
	u64 oddities; /* 0 for a present, user, write-back page with a frame of its own */
	u64 entry_ns; /* from a timed walk: how much longer than a hit the read of a 4K page's entry took */
};

static u64 current_pgd(void)
{
	u64 mm = peek(bpf_get_current_task() + OFFSET(task_struct, active_mm));

	return peek(mm + OFFSET(mm_struct, pgd));
}

static u64 timed_peek(u64 address, u64 *extra_ns)
{
	/* Another line of the same table pays for the kernel's own translation of it, which the
	 * processor's walk does without. */
	peek(address ^ SMALL_PAGE / 2);

	u64 began = bpf_ktime_get_ns(), value = peek(address), between = bpf_ktime_get_ns();

	peek(address);

	s64 extra = (between - began) - (bpf_ktime_get_ns() - between);

	*extra_ns = extra > 0 ? extra : 0;
	return value;
}

static struct page_info timed_walk(struct control *control, u64 address, bool timed)
{
	struct page_info none = {NA, NA, NA};
	u64 levels = control->levels, table = current_pgd();

	if (!levels || address == NA)
		return none;
	/* The bits above those that the tables translate must all be alike. */
	if ((u64)(((s64)address >> (levels * 9 + 11)) + 1) > 1)
		return none;
#pragma unroll
	for (int level = 5; level > 0; level--) {
		if (level > levels)
			continue;

		u64 size = 1ULL << (3 + 9 * level);
		u64 at = table + address / size % 512 * 8, entry_ns = 0;
		u64 entry = timed && level == 1 ? timed_peek(at, &entry_ns) : peek(at);
		u64 frame = entry & control->address_mask;

		if (!(entry & ENTRY_PRESENT))
			break;
		if (level == 1 || (level <= 3 && entry & ENTRY_HUGE)) {
			u64 phys_addr = frame & ~(size - 1) | address % size;
			u64 oddities = entry & (ENTRY_UNCACHED | ENTRY_PAT(level) | ENTRY_SPECIAL);

			oddities |= ~entry & ENTRY_USER;
			if (entry & ENTRY_SPECIAL)
				phys_addr = NA;
			return (struct page_info){phys_addr, size, oddities, entry_ns};
		}
		/* A table that is freed under us holds anything, and devices' registers are mapped
		 * beyond the direct map's end. */
		if (frame >= control->memory_end)
			break;
		table = control->direct_map + frame;
	}
	return none;
}

static struct page_info walk(struct control *control, u64 address)
{
	return timed_walk(control, address, false);
}

/* Whether a user's page is in ordinary RAM, so that reading it has no effect and cannot stall. */
static bool is_ordinary(struct control *control, struct page_info page)
{
	return !page.oddities && page.phys_addr < control->memory_end;
}

static bool is_ordinary_memory(struct control *control, u64 address)
{
	return is_ordinary(control, walk(control, address));
}

/* Returns false, without reading, unless the whole word is in one page of ordinary RAM. */
static bool read_user_word(struct control *control, u64 address, u64 *word)
{
	if (address % SMALL_PAGE > SMALL_PAGE - sizeof(*word) || !is_ordinary_memory(control, address))
		return false;
	return !bpf_probe_read_user(word, sizeof(*word), (void *)address);
}

/* The self-test that capture/pagewalk.py runs. Its arguments are an address of that process and
 * the physical address that the walk must find for it. */
int check_page_walk(void *ctx)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);

	if (!(WALK_PAGES || NEED_folio_size || UNWINDS) || !control)
		return 0;
	return walk(control, PUBLIC(ctx, 0)).phys_addr == PUBLIC(ctx, 8);
}

static void read_pages(struct hit *hit, struct sample *s)
{
	if (WALK_PAGES) {
		if (NEED_phys_addr || NEED_page_size) {
			struct page_info page = walk(hit->control, s->addr);

			s->phys_addr = page.phys_addr;
			s->page_size = page.size;
		}
		if (NEED_code_page_size)
			s->code_page_size = walk(hit->control, s->ip).size;
		return;
	}
	if (NEED_phys_addr)
		s->phys_addr = known(peek(hit->data + OFFSET(perf_sample_data, phys_addr)));
	if (NEED_page_size)
		s->page_size = known(peek(hit->data + OFFSET(perf_sample_data, data_page_size)));
	if (NEED_code_page_size)
		s->code_page_size = known(peek(hit->data + OFFSET(perf_sample_data, code_page_size)));
}

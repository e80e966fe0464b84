/* What a runtime's C file, such as cpython.c, uses to read the sampled process.
 *
 * Reads follow the rules of the probes: the sample is in user mode, and a page is read only if it
 * is present and is normal RAM. A pointer from the process can therefore neither fault a page in
 * nor reach a device.
 */

#define CHECKED_PAGES 8

SHARED_ARRAY(app_code_ids, struct app_code, APP_CODE_SLOTS);

struct reader {
	struct control *control;
	struct settings *settings;
	u64 ip;		    /* where the thread was interrupted */
	u64 sample_ip;	    /* the instruction that made the access */
	u64 addr;	    /* the address that it accessed, or NA */
	u64 thread_pointer; /* the base of the fs segment */
	u64 *regs;	    /* 32 words, of which the first are struct pt_regs */
	u64 *checked_pages; /* a direct-mapped cache of the pages that this sample may read */
};

static bool may_read_page(struct reader *r, u64 page)
{
	u64 *checked = &r->checked_pages[page % CHECKED_PAGES];

	if (!page)
		return false;
	if (ONCE(*checked) == page)
		return true;
	/* This walk has no branches, of which a loop of reads would have too many for Linux 6.1. */
	if (!direct_map_page(r->control, page * SMALL_PAGE))
		return false;
	ONCE(*checked) = page;
	return true;
}

/* Read `size` bytes, a constant of at most a page. On failure, `to` is filled with zeros. */
static bool read_user(struct reader *r, u64 address, void *to, u32 size)
{
	u64 from = address;

#pragma nounroll
	for (u64 is_end = 0; is_end < 2; is_end++) {
		asm volatile("" : "+r"(is_end)); /* Stops the compiler from unrolling the loop. */
		if (!may_read_page(r, (address + is_end * (size - 1)) / SMALL_PAGE)) {
			from = NA; /* The helper rejects this without touching memory. */
			break;
		}
	}
	return !bpf_probe_read_user(to, size, (void *)from);
}

static u64 user_u64(struct reader *r, u64 address)
{
	u64 value;

	read_user(r, address, &value, sizeof(value));
	return value;
}

static u32 user_u32(struct reader *r, u64 address)
{
	u32 value;

	read_user(r, address, &value, sizeof(value));
	return value;
}

/* Whether the resolver has said that this code is the program's own. Without -g, a walk of the
 * stack can stop there. */
static bool is_app_code(u64 id)
{
	u32 slot = id % APP_CODE_SLOTS;
	struct app_code *known = app_code_ids.lookup(&slot);

	return known && known->id == id;
}

/* Finds the size of the folio that backs a page, from the vmemmap: the kernel's array with one
 * `struct page` for each physical frame.
 *
 * Only one bit of that struct is read, the one that marks a tail page, which is any page of a folio
 * but the first. That bit has kept its position since Linux 4.6, whereas the folio's order field
 * has moved several times.
 */

#define LARGEST_ORDER 9 /* of a folio that can be mapped in small pages */
#define TAIL_BIT 1      /* in compound_head, which shares its offset with `lru` */

static u64 struct_page_of(struct control *control, u64 frame)
{
	return control->vmemmap + frame * STRUCT_PAGE_SIZE;
}

/* A folio is aligned to its size. So an aligned block of frames lies within one folio exactly if
 * its middle frame is a tail page: with any smaller folio, that frame would be a head. The loop
 * doubles the block until that test fails. */
static u64 folio_size_of(struct control *control, struct page_info page)
{
	u64 frame = page.phys_addr / SMALL_PAGE, frames = 1;

	if (!control->vmemmap || page.phys_addr >= control->memory_end)
		return NA;
	if (page.size > SMALL_PAGE)
		return page.size;
#pragma unroll
	for (int order = 1; order <= LARGEST_ORDER; order++) {
		u64 middle = (frame & ~(2 * frames - 1)) + frames;

		if (!(read_kernel_u64(struct_page_of(control, middle) + OFFSET(page, lru)) & TAIL_BIT))
			break;
		frames *= 2;
	}
	return frames * SMALL_PAGE;
}

/* capture/pagewalk.py runs this once, to compute where the array starts.
 *
 * A task keeps a pointer to the `struct page` of its kernel stack, and the page walk gives that
 * stack's frame. The result must have KASLR's alignment, which is the argument. It does not if the
 * kernel keeps its `struct page`s in several arrays, as without CONFIG_SPARSEMEM_VMEMMAP.
 */
int locate_vmemmap(void *ctx)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);

	if (!NEED_folio_size || !control)
		return 0;

	u64 area = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, stack_vm_area));
	u64 stack_page = read_kernel_u64(read_kernel_u64(area + OFFSET(vm_struct, pages)));
	u64 stack = page_walk(control, read_kernel_u64(area + OFFSET(vm_struct, addr))).phys_addr;
	u64 vmemmap = stack_page - stack / SMALL_PAGE * STRUCT_PAGE_SIZE;

	if (!stack_page || stack == NA || vmemmap & (CTX_FIELD(ctx, 0) - 1))
		return 0;
	control->vmemmap = vmemmap;
	return 1;
}

static void read_folio(struct invocation *inv, struct sample *s)
{
	if (NEED_folio_size)
		s->folio_size = folio_size_of(inv->control, page_walk(inv->control, s->addr));
}

/* Aggregates samples by key in a hash table that Python reads through shared memory.
 *
 * The table is an array of rows plus a set-associative index. A key begins with its CPU's number,
 * so each row is written by one CPU only and needs no lock or atomic, even in an NMI. The index is
 * just a cache: if it evicts a row's entry, that key gets a second row, and Python merges the two
 * just as it merges the rows of different CPUs.
 *
 * The index needs no barrier either. Another CPU's row can never match, however little of it is
 * visible to this CPU yet.
 *
 * Both arrays are double-buffered: the program fills one half while Python drains the other.
 */

SHARED_ARRAY(rows, struct row, 2 * MAP_ENTRIES);
SHARED_ARRAY(buckets, struct bucket, 2 * INDEX_BUCKETS);

/* `key` is a struct cpu_key, which has the same layout as the start of a row. */
static bool has_key(struct row *row, u64 *key)
{
	u64 difference = 0;

#pragma unroll
	for (int i = 0; i <= KEY_WORDS; i++)
		difference |= ((u64 *)row)[i] ^ key[i];
	return !difference;
}

/* Returns NULL if the key is new and the table is full. */
static struct row *find_or_add_row(struct invocation *inv, u64 *key)
{
	u64 hash = 0;

#pragma unroll
	for (int i = 0; i <= KEY_WORDS; i++)
		hash = hash_combine(hash, key[i]);

	u32 at = inv->buffer * INDEX_BUCKETS + (hash >> 32) % INDEX_BUCKETS, way;
	struct bucket *bucket = buckets.lookup(&at);
	struct row *row;

	if (!bucket)
		return NULL;
#pragma unroll
	for (way = 0; way < WAYS; way++) {
		u32 entry = ONCE(bucket->rows[way]);

		if (!entry)
			break;
		at = entry - 1;
		row = rows.lookup(&at);
		if (row && has_key(row, key))
			return row;
	}

	u64 used = fetch_and_increment(&inv->control->rows_used[inv->buffer]);

	at = inv->buffer * MAP_ENTRIES + used;
	row = rows.lookup(&at);
	if (used >= MAP_ENTRIES || !row)
		return NULL;
#pragma unroll
	for (int i = 0; i <= KEY_WORDS; i++)
		((u64 *)row)[i] = key[i];
	/* Take the bucket's first free way or, if it is full, evict an arbitrary one. */
	bucket->rows[(way < WAYS ? way : used) % WAYS] = at + 1;
	return row;
}

static enum disposition store_sample(struct invocation *inv, struct sample *s)
{
	struct cpu_key on_stack, *key = build_key(s, &on_stack);
	struct row *row = key ? find_or_add_row(inv, (u64 *)key) : NULL;

	if (!row)
		return MAP_FULL;
	if (KEEP_TIMES) {
		if (!*row->samples)
			*row->time = s->time;
		*row->last_time = s->time;
	}
	if (SUM_WEIGHTS && s->local_weight != NA) {
		*row->weight += s->local_weight;
		*row->weighted_samples += 1;
	}
	*row->samples += 1;
	*row->period += s->period;
	return COUNTED;
}

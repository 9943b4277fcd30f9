/*
 * Memory keys: regions, windows, and access to their memory. A key is an index into the
 * device's table, and a variant in its low byte. On mlx5 the local and remote keys are the same.
 *
 * Two traps of the real device are kept. The kernel caches the keys of regions, so the one that
 * was freed last is the next one given out, variant and all. And a window holds only the key of
 * its region, so nothing stops that region from being deregistered.
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "table.h"
#include "verbs.h"

enum {
	ACCESS_WRITES = IB_UVERBS_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_ATOMIC,
	ACCESS_KNOWN = (2 * IB_UVERBS_ACCESS_HUGETLB - 1) | IB_UVERBS_ACCESS_OPTIONAL_RANGE,
	FIRST_INDEX = 0x1000,
	WINDOW_TYPE_2 = 2,
};

struct key {
	struct object object;
	struct object *pd;
	uint32_t value;
	uint64_t start, length; /* the addresses that requests use */
	unsigned access;
	uint64_t target; /* where start is: in a region's memory, or in a window's region */

	int dmabuf; /* a region's memory, or -1 for the program's */

	bool free, type_2; /* for a window */
	uint32_t region_key, qp_number;
};

/* Regions have the even indices, and windows the odd ones. */
static struct table tables[MAX_DEVICES][2];

static struct table *table_of(const struct device *device, uint32_t value)
{
	return &tables[device->index][value >> 8 & 1];
}

static uint32_t slot_of(uint32_t value)
{
	return ((value >> 8) - FIRST_INDEX) / 2;
}

/* find_index ignores the variant. */
static struct key *find_index(const struct device *device, uint32_t value)
{
	return table_get(table_of(device, value), slot_of(value));
}

static uint32_t new_value(const struct device *device, struct key *key, bool window)
{
	static uint8_t windows_made;
	uint32_t slot = table_add(&tables[device->index][window], key);
	uint8_t variant = window ? ++windows_made : slot;

	return (FIRST_INDEX + 2 * slot + window) << 8 | variant;
}

static void free_value(const struct key *key)
{
	table_remove(table_of(key->object.context->device, key->value), slot_of(key->value));
}

static void key_destroy(struct object *object)
{
	struct key *key = (struct key *)object;

	free_value(key);
	key->pd->users--;
	if (key->dmabuf >= 0)
		close(key->dmabuf);
}

static struct key *key_create(struct object *pd, enum kind kind)
{
	struct key *key = object_create(pd->context, kind, sizeof(*key), key_destroy);

	key->value = new_value(pd->context->device, key, kind == KIND_WINDOW);
	key->pd = pd;
	key->dmabuf = -1;
	key->qp_number = KEY_ANY_QP;
	pd->users++;
	return key;
}

static int check_region(const struct object *pd, uint64_t target, uint64_t start, uint64_t length, unsigned access)
{
	if (!pd || access & ~ACCESS_KNOWN)
		return -EINVAL;
	if (access & ACCESS_WRITES && !(access & IB_UVERBS_ACCESS_LOCAL_WRITE))
		return -EINVAL;
	if (!length || target + length < target || (target ^ start) % getpagesize())
		return -EINVAL;
	return 0;
}

static struct key *region_create(struct object *pd, uint64_t target, uint64_t start, uint64_t length, unsigned access)
{
	struct key *region = key_create(pd, KIND_REGION);

	region->target = target;
	region->start = start;
	region->length = length;
	region->access = access;
	return region;
}

static int pin(struct call *call, uint64_t address, uint64_t length, unsigned access)
{
	if (access & IB_UVERBS_ACCESS_ON_DEMAND)
		return 0;
	return call_fault_in(call, address, length, access & (ACCESS_WRITES | IB_UVERBS_ACCESS_MW_BIND));
}

int reg_mr(struct command *command)
{
	const struct ib_uverbs_reg_mr *in = command->in;
	struct ib_uverbs_reg_mr_resp *out = command->out;
	struct object *pd = object_find(command->context, KIND_PD, in->pd_handle);
	int err = check_region(pd, in->start, in->hca_va, in->length, in->access_flags) ?:
		  pin(command->call, in->start, in->length, in->access_flags);

	if (err)
		return err;

	struct key *region = region_create(pd, in->start, in->hca_va, in->length, in->access_flags);

	*out = (struct ib_uverbs_reg_mr_resp){ region->object.handle, region->value, region->value };
	return 0;
}

/* The kernel changes a region in place, and so keeps its key, only if that is cheap. */
static bool keeps_key(const struct key *region, const struct key *changed, bool new_range)
{
	enum { IN_PLACE = ACCESS_WRITES | IB_UVERBS_ACCESS_REMOTE_READ | IB_UVERBS_ACCESS_RELAXED_ORDERING };

	if ((region->access ^ changed->access) & ~IN_PLACE)
		return false;
	if (!new_range)
		return true;
	return !(region->access & IB_UVERBS_ACCESS_ON_DEMAND) && region->dmabuf < 0 &&
	       changed->length <= roundup(region->length, getpagesize());
}

int rereg_mr(struct command *command)
{
	enum { NEW_RANGE = 1, NEW_PD = 2, NEW_ACCESS = 4 };
	const struct ib_uverbs_rereg_mr *in = command->in;
	struct ib_uverbs_rereg_mr_resp *out = command->out;
	struct key *region = object_find(command->context, KIND_REGION, in->mr_handle);

	if (!region || !in->flags || in->flags & ~(NEW_RANGE | NEW_PD | NEW_ACCESS))
		return -EINVAL;

	struct key changed = *region;

	if (in->flags & NEW_PD)
		changed.pd = object_find(command->context, KIND_PD, in->pd_handle);
	if (in->flags & NEW_ACCESS)
		changed.access = in->access_flags;
	if (in->flags & NEW_RANGE) {
		changed.target = in->start;
		changed.start = in->hca_va;
		changed.length = in->length;
		changed.dmabuf = -1;
	}

	int err = check_region(changed.pd, changed.target, changed.start, changed.length, changed.access);

	if (!err && changed.dmabuf < 0)
		err = pin(command->call, changed.target, changed.length, changed.access);
	if (err)
		return err;
	if (!keeps_key(region, &changed, in->flags & NEW_RANGE)) {
		changed.value = new_value(command->context->device, region, false);
		free_value(region);
	}
	if (region->dmabuf != changed.dmabuf)
		close(region->dmabuf);
	region->pd->users--;
	changed.pd->users++;
	changed.pd->took_moved_region |= changed.pd != region->pd;
	*region = changed;
	*out = (struct ib_uverbs_rereg_mr_resp){ region->value, region->value };
	return 0;
}

/* A memfd stands for a dma-buf. As with a GPU's memory, the program need not have it mapped. */
int reg_dmabuf_mr(struct method *method)
{
	struct object *pd = object_find(method->context, KIND_PD, method_in(method, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE));
	uint64_t offset = method_in(method, UVERBS_ATTR_REG_DMABUF_MR_OFFSET);
	uint64_t length = method_in(method, UVERBS_ATTR_REG_DMABUF_MR_LENGTH);
	uint64_t start = method_in(method, UVERBS_ATTR_REG_DMABUF_MR_IOVA);
	unsigned access = method_in(method, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS);
	struct stat status;
	int err = check_region(pd, offset, start, length, access);

	if (err)
		return err;
	if (access & (IB_UVERBS_ACCESS_MW_BIND | IB_UVERBS_ACCESS_ZERO_BASED | IB_UVERBS_ACCESS_ON_DEMAND))
		return -EINVAL;

	int fd = call_descriptor(method->call, method_in(method, UVERBS_ATTR_REG_DMABUF_MR_FD));

	if (fd < 0)
		return fd;
	if (fcntl(fd, F_GET_SEALS) < 0 || fstat(fd, &status) || offset + length > (uint64_t)status.st_size)
		return -EINVAL;

	struct key *region = region_create(pd, offset, start, length, access);

	region->dmabuf = dup(fd);
	if (region->dmabuf < 0)
		die("cannot keep a dma-buf: %m");
	return method_out_handle(method, UVERBS_ATTR_REG_DMABUF_MR_HANDLE, &region->object) ?:
	       method_out(method, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &region->value, sizeof(region->value)) ?:
	       method_out(method, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &region->value, sizeof(region->value));
}

int dereg_mr(struct command *command)
{
	const struct ib_uverbs_dereg_mr *in = command->in;

	return object_destroy(command->context, KIND_REGION, in->mr_handle, NULL);
}

int alloc_mw(struct command *command)
{
	const struct ib_uverbs_alloc_mw *in = command->in;
	struct ib_uverbs_alloc_mw_resp *out = command->out;
	struct object *pd = object_find(command->context, KIND_PD, in->pd_handle);

	if (!pd || in->mw_type < 1 || in->mw_type > WINDOW_TYPE_2)
		return -EINVAL;

	struct key *window = key_create(pd, KIND_WINDOW);

	window->free = true;
	window->type_2 = in->mw_type == WINDOW_TYPE_2;
	out->mw_handle = window->object.handle;
	out->rkey = window->value;
	return 0;
}

int dealloc_mw(struct command *command)
{
	const struct ib_uverbs_dealloc_mw *in = command->in;

	return object_destroy(command->context, KIND_WINDOW, in->mw_handle, NULL);
}

static struct key *find_window(struct qp *qp, uint32_t value)
{
	struct key *key = find_index(device_of(qp), value);

	return key && key->object.kind == KIND_WINDOW && key->pd == qp->pd ? key : NULL;
}

static bool is_bound_through(const struct key *window, uint32_t value, const struct qp *qp)
{
	return !window->free && window->value == value && window->qp_number == qp->number;
}

/* key_change carries out a UMR request. The NIC looks at a bind's region only when the window is used. */
enum syndrome key_change(struct qp *qp, uint32_t value, const struct umr_segments *umr, const struct data_segment *region)
{
	struct key *window = find_window(qp, value);
	uint64_t mask = be64toh(umr->mask);

	if (!window || (umr->flags & UMR_CHECK_FREE && !window->free))
		return BIND_ERROR;
	if (umr->flags & UMR_CHECK_QP && !is_bound_through(window, value, qp))
		return BIND_ERROR;
	if (mask & UMR_SET_FREE)
		window->free = umr->free & KEY_FREE;
	if (mask & UMR_SET_KEY)
		window->value = (window->value & ~0xffu) | (be32toh(umr->qp_and_variant) & 0xff);
	if (mask & UMR_SET_QP)
		window->qp_number = be32toh(umr->qp_and_variant) >> 8;
	if (mask & UMR_SET_START)
		window->start = be64toh(umr->start);
	if (mask & UMR_SET_LENGTH)
		window->length = be64toh(umr->length);
	if (mask & UMR_SET_ACCESS) {
		enum { LOCAL_WRITE = 0x08, REMOTE_READ = 0x10, REMOTE_WRITE = 0x20, ATOMIC = 0x40 };

		window->access = (umr->access & LOCAL_WRITE ? IB_UVERBS_ACCESS_LOCAL_WRITE : 0) |
				 (umr->access & REMOTE_READ ? IB_UVERBS_ACCESS_REMOTE_READ : 0) |
				 (umr->access & REMOTE_WRITE ? IB_UVERBS_ACCESS_REMOTE_WRITE : 0) |
				 (umr->access & ATOMIC ? IB_UVERBS_ACCESS_REMOTE_ATOMIC : 0);
	}
	if (region) {
		window->region_key = be32toh(region->key);
		window->target = be64toh(region->address);
		window->length = MIN(window->length, segment_length(region));
	}
	return SUCCESS;
}

/* key_invalidate is the peer's way to free a window. */
bool key_invalidate(struct qp *qp, uint32_t value)
{
	struct key *window = find_window(qp, value);

	if (!window || !window->type_2 || !is_bound_through(window, value, qp))
		return false;
	window->free = true;
	return true;
}

static const struct key *find_granting(const struct object *pd, uint32_t value, uint64_t address, uint64_t length,
				       unsigned access)
{
	const struct key *key = find_index(pd->context->device, value);

	if (!key || key->value != value || key->free || key->pd != pd || (key->access & access) != access)
		return NULL;
	if (address < key->start || length > key->length || address - key->start > key->length - length)
		return NULL;
	return key;
}

void spans_clear(struct spans *spans)
{
	spans->count = 0;
	spans->length = 0;
}

static void append(struct spans *spans, struct span span)
{
	spans->list[spans->count++] = span;
	spans->length += span.length;
}

void spans_add_bytes(struct spans *spans, void *bytes, uint64_t length)
{
	append(spans, (struct span){ .bytes = bytes, .length = length });
}

/* spans_add reports whether the key grants that access to qp. */
bool spans_add(struct spans *spans, const struct qp *qp, const struct object *pd, uint32_t value, uint64_t address,
	       uint64_t length, unsigned access)
{
	const struct key *key = find_granting(pd, value, address, length, access);

	if (key && key->object.kind == KIND_WINDOW) {
		if (key->qp_number != KEY_ANY_QP && key->qp_number != qp->number)
			return false;
		address += key->target - key->start;
		key = find_granting(pd, key->region_key, address, length,
				    access & ACCESS_WRITES ? IB_UVERBS_ACCESS_LOCAL_WRITE : ACCESS_LOCAL_READ);
	}
	if (!key || key->object.kind != KIND_REGION)
		return false;
	append(spans, (struct span){ .region = key, .address = address - key->start + key->target, .length = length });
	return true;
}

enum direction { LOAD, STORE };

static bool move_region(const struct key *region, uint64_t address, uint8_t *buffer, size_t length, enum direction direction)
{
	struct process *process = process_of(&region->object);

	if (region->dmabuf >= 0) {
		ssize_t moved = direction == STORE ? pwrite(region->dmabuf, buffer, length, address) :
						     pread(region->dmabuf, buffer, length, address);

		return moved == (ssize_t)length;
	}

	int err = direction == STORE ? process_write(process, address, buffer, length) :
				       process_read(process, address, buffer, length);

	/* A real NIC would use the pages that were pinned, and the program would never see the bytes. */
	if (err == -EFAULT && !(region->access & IB_UVERBS_ACCESS_ON_DEMAND) && process_is_alive(process))
		malformed(process, "the memory at %#lx, registered with key %#x, was unmapped while a request used it",
			  address, region->value);
	return !err;
}

/* move moves length bytes between buffer and the spans, from offset in them. */
static bool move(const struct spans *spans, uint64_t offset, uint8_t *buffer, size_t length, enum direction direction)
{
	for (const struct span *span = spans->list; length; span++) {
		if (offset >= span->length) {
			offset -= span->length;
			continue;
		}

		size_t part = MIN(length, span->length - offset);

		if (span->bytes && direction == STORE)
			memcpy(span->bytes + offset, buffer, part);
		else if (span->bytes)
			memcpy(buffer, span->bytes + offset, part);
		else if (!move_region(span->region, span->address + offset, buffer, part, direction))
			return false;
		buffer += part;
		length -= part;
		offset = 0;
	}
	return true;
}

/* spans_copy copies all of from into to, from offset on. The caller has checked that it fits. */
enum copy_result spans_copy(const struct spans *to, uint64_t offset, const struct spans *from)
{
	static uint8_t buffer[64 << 10];

	for (uint64_t done = 0; done < from->length; done += sizeof(buffer)) {
		size_t part = MIN(sizeof(buffer), from->length - done);

		if (!move(from, done, buffer, part, LOAD))
			return SOURCE_FAILED;
		if (!move(to, offset + done, buffer, part, STORE))
			return TARGET_FAILED;
	}
	return COPIED;
}

/* The folder that stands for /sys. Programs find it through SYSFS_PATH. */
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "verbs.h"

static const char *sysfs_root;
static char folder[PATH_MAX]; /* where put writes */

/* enter makes the folder, with all those above it. */
PRINTF(1) static void enter(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(folder, sizeof(folder), format, arguments);
	va_end(arguments);
	for (char *slash = folder; (slash = strchr(slash + 1, '/'));) {
		*slash = 0;
		mkdir(folder, 0755);
		*slash = '/';
	}
	mkdir(folder, 0755);
}

/* put replaces the file in one step, since a program may be reading it. */
PRINTF(2) static void put(const char *name, const char *format, ...)
{
	static const char draft[] = "draft";
	char path[2 * PATH_MAX];
	va_list arguments;

	snprintf(path, sizeof(path), "%s/%s", folder, name);

	FILE *file = fopen(draft, "w");

	if (!file)
		die("cannot create %s: %m", path);
	va_start(arguments, format);
	vfprintf(file, format, arguments);
	va_end(arguments);
	fputc('\n', file);
	if (fclose(file) || rename(draft, path))
		die("cannot write %s: %m", path);
}

/* put_groups writes bytes as groups of four hexadecimal digits, the form of GIDs and GUIDs. */
static void put_groups(const char *name, const void *data, size_t length)
{
	const uint8_t *bytes = data;
	char text[48];

	for (size_t i = 0; i < length / 2; i++)
		sprintf(text + 5 * i, "%02x%02x:", bytes[2 * i], bytes[2 * i + 1]);
	put(name, "%.*s", (int)(5 * length / 2 - 1), text);
}

static void create_gids(const char *port, const struct device *device)
{
	for (unsigned index = 0; index < GID_TABLE_LENGTH; index++) {
		const struct gid_entry *entry = &device->gids[index];
		char name[8];

		snprintf(name, sizeof(name), "%u", index);
		enter("%s/gids", port);
		put_groups(name, entry->gid, sizeof(entry->gid));
		if (!entry->valid)
			continue;
		enter("%s/gid_attrs/types", port);
		put(name, "%s", entry->type == IB_UVERBS_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
		enter("%s/gid_attrs/ndevs", port);
		if (link_is_roce)
			put(name, "lo");
	}
}

void sysfs_show_port_state(const struct device *device)
{
	enter("%s/class/infiniband/%s/ports/%d", sysfs_root, device->name, PORT);
	put("state", device->is_down ? "1: DOWN" : "4: ACTIVE");
	put("phys_state", device->is_down ? "2: Polling" : "5: LinkUp");
}

static void show_counters(const struct device *device)
{
	static const char *const names[COUNTERS] = {
		[SENT_WORDS] = "counters/port_xmit_data",
		[SENT_PACKETS] = "counters/port_xmit_packets",
		[RECEIVED_WORDS] = "counters/port_rcv_data",
		[RECEIVED_PACKETS] = "counters/port_rcv_packets",
		[OUT_OF_BUFFER] = "hw_counters/out_of_buffer",
		[ACK_TIMEOUTS] = "hw_counters/local_ack_timeout_err",
	};

	enter("%s/class/infiniband/%s/ports/%d", sysfs_root, device->name, PORT);
	for (enum counter counter = 0; counter < COUNTERS; counter++)
		put(names[counter], "%lu", device->counters[counter]);
}

static void counters_changed(struct timer *timer)
{
	show_counters(CONTAINER(timer, struct device, counters_timer));
}

/* Writing files is slow, so they lag behind the counts. */
void sysfs_count(struct device *device, enum counter counter, uint64_t amount)
{
	device->counters[counter] += amount;
	if (!device->counters_timer.position)
		timer_start(&device->counters_timer, 100 * MILLISECOND, counters_changed);
}

/* Data is counted in words of four bytes. The model leaves out headers and acknowledgements. */
void sysfs_count_traffic(struct device *from, struct device *to, uint64_t packets, uint64_t bytes)
{
	sysfs_count(from, SENT_PACKETS, packets);
	sysfs_count(from, SENT_WORDS, howmany(bytes, 4));
	sysfs_count(to, RECEIVED_PACKETS, packets);
	sysfs_count(to, RECEIVED_WORDS, howmany(bytes, 4));
}

static void create_port(const char *root, const struct device *device)
{
	char port[PATH_MAX / 2];

	snprintf(port, sizeof(port), "%s/class/infiniband/%s/ports/%d", root, device->name, PORT);
	enter("%s", port);
	put("rate", "100 Gb/sec (4X EDR)");
	put("link_layer", "%s", link_is_roce ? "Ethernet" : "InfiniBand");
	put("lid", "0x%x", device->lid);
	enter("%s/pkeys", port);
	put("0", "0x%04x", DEFAULT_PKEY);
	if (!link_is_roce)
		put("1", "0x0000");
	enter("%s/counters", port);
	enter("%s/hw_counters", port);
	show_counters(device);
	create_gids(port, device);
	sysfs_show_port_state(device);
}

static void create_device(const char *root, const struct device *device)
{
	uint64_t guid = htobe64(device->guid);
	char function[64], target[128], link[2 * PATH_MAX];

	snprintf(function, sizeof(function), "devices/pci0000:00/0000:%02x:00.0", 8 + device->index);
	enter("%s/%s", root, function);
	put("modalias", "pci:v000015B3d0000101Dsv000015B3sd00000016bc02sc00i00");
	put("vendor", "0x15b3");
	put("device", "0x101d");
	put("numa_node", "0");

	enter("%s/class/infiniband/%s", root, device->name);
	put("node_type", "1: CA");
	put("fw_ver", "22.39.1002");
	put("board_id", "MODEL");
	put_groups("node_guid", &guid, sizeof(guid));
	put_groups("sys_image_guid", &guid, sizeof(guid));
	snprintf(target, sizeof(target), "../../../%s", function);
	snprintf(link, sizeof(link), "%s/device", folder);
	if (symlink(target, link))
		die("cannot create %s: %m", link);
	create_port(root, device);

	enter("%s/class/infiniband_verbs/uverbs%u", root, device->index);
	put("ibdev", "%s", device->name);
	put("dev", "%d:%u", UVERBS_MAJOR, UVERBS_FIRST_MINOR + device->index);
	put("abi_version", "1");
}

void sysfs_create(const char *root)
{
	sysfs_root = root;
	enter("%s/class/infiniband_verbs", root);
	put("abi_version", "6");
	enter("%s/class/misc/rdma_cm", root);
	put("abi_version", "4");
	put("dev", "%d:%d", CM_MAJOR, CM_MINOR);
	for (unsigned i = 0; i < device_count; i++)
		create_device(root, &devices[i]);
}

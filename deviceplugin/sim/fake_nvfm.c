/* A stand-in for libnvfm, with Fabric Manager's state in files beside it. The real one has never been run here.
 * The layouts and codes are from NVIDIA's documentation. What is marked as a guess is from other users' code. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct connect { uint32_t version; char address[256]; uint32_t timeout, is_socket, type; };
struct gpu { uint32_t module; char uuid[80], bus[32]; uint32_t links, most_links, rate; };
struct partition { uint32_t id, active, count; struct gpu gpus[16]; };
struct list { uint32_t version, count, most; struct partition partitions[64]; };
struct activated { uint32_t version, count, ids[64]; };
struct dropped { uint32_t version, count; struct { uint32_t id, count, modules[16]; } partitions[64]; };

static char *path_of(const char *format, ...)
{
	static char path[4096];
	Dl_info self;
	va_list arguments;

	dladdr(path_of, &self);
	strcpy(path, self.dli_fname);
	strcat(dirname(path), "/fabric/");
	va_start(arguments, format);
	vsprintf(path + strlen(path), format, arguments);
	va_end(arguments);
	return path;
}

#define HAS(...) (access(path_of(__VA_ARGS__), F_OK) == 0)

static int read_text(const char *path, char *text)
{
	FILE *file = fopen(path, "r");

	return file && (fscanf(file, "%31s", text), fclose(file), 1);
}

static void note(const char *call, const char *format, ...)
{
	FILE *file = fopen(path_of("calls"), "a");
	va_list arguments;

	fprintf(file, "%s ", call);
	va_start(arguments, format);
	vfprintf(file, format, arguments);
	va_end(arguments);
	fputc('\n', file);
	fclose(file);
}

/* Each line of `table` is an ID, a count and the modules. */
static int next(FILE *table, struct partition *own)
{
	memset(own, 0, sizeof *own);
	if (fscanf(table, "%u %u", &own->id, &own->count) != 2)
		return fclose(table), 0;
	for (struct gpu *gpu = own->gpus; gpu < own->gpus + own->count; gpu++) {
		fscanf(table, "%u", &gpu->module);
		gpu->most_links = own->count > 1 ? 18 : 0; /* a healthy single GPU has none */
		gpu->links = gpu->most_links && HAS("fewer-links-%u", gpu->module) ? 16 : gpu->most_links;
		if (!read_text(path_of("bus-%u", gpu->module), gpu->bus))
			strcpy(gpu->bus, "00000000:00:00.0");
	}
	own->active = HAS("active-%u", own->id);
	return 1;
}

static unsigned modules_of(struct partition *own)
{
	unsigned mask = 0;

	for (unsigned i = 0; i < own->count; i++)
		mask |= 1u << own->gpus[i].module;
	return mask;
}

#define EACH(own) for (FILE *table = fopen(path_of("table"), "r"); next(table, &own);)

/* That it lists nothing until it has been told what was active is a guess; `lists-meanwhile` is the other one. */
static int state(int only_lists)
{
	while (HAS("hangs"))
		usleep(10000);
	if (HAS("away"))
		return -9;
	return HAS("bare-metal") ? -3 : HAS("restarted") && !(only_lists && HAS("lists-meanwhile")) ? -8 : 0;
}

int fmLibInit(void) { return 0; }
int fmDisconnect(void *handle) { return 0; }

int fmConnect(struct connect *where, void **handle)
{
	if (where->version != 0x0100010c && (where->version != 0x02000110 || HAS("old")))
		return -6;
	if (where->version == 0x02000110 && where->type != 1 + where->is_socket)
		return -1;
	note("connect", "%s %u", where->address, where->is_socket);
	*handle = handle;
	return HAS("away") ? -9 : 0;
}

int fmGetSupportedFabricPartitions(void *handle, struct list *list)
{
	struct partition own;

	if (list->version != 0x0102030c || state(1))
		return state(1) ?: -6;
	list->count = list->most = 0;
	EACH(own) {
		list->most++;
		if (!HAS("dropped-%u", own.id))
			list->partitions[list->count++] = own;
	}
	return 0;
}

int fmGetUnsupportedFabricPartitions(void *handle, struct dropped *list)
{
	struct partition own;

	if (list->version != 0x01001208)
		return -6;
	list->count = 0;
	EACH(own) {
		if (!HAS("dropped-%u", own.id))
			continue;
		list->partitions[list->count].id = own.id;
		list->partitions[list->count].count = own.count;
		for (unsigned i = 0; i < own.count; i++)
			list->partitions[list->count].modules[i] = own.gpus[i].module;
		list->count++;
	}
	return 0;
}

/* The codes of newer releases, and the one for an overlap, are guesses. */
int fmActivateFabricPartition(void *handle, uint32_t id)
{
	struct partition own;
	unsigned wanted = 0, in_use = 0;

	if (state(0))
		return state(0);
	EACH(own) {
		wanted |= own.id == id && !HAS("dropped-%u", id) ? modules_of(&own) : 0;
		in_use |= own.active ? modules_of(&own) : 0;
	}
	if (!wanted || HAS("cannot-train"))
		return wanted ? -10 : -1;
	if (wanted & in_use)
		return HAS("old") ? -7 : HAS("active-%u", id) ? -17 : -24;
	note("activate", "%u", id);
	return fclose(fopen(path_of("active-%u", id), "w"));
}

int fmDeactivateFabricPartition(void *handle, uint32_t id)
{
	if (state(0))
		return state(0);
	if (!HAS("active-%u", id))
		return HAS("old") ? -4 : -18;
	note("deactivate", "%u", id);
	return unlink(path_of("active-%u", id));
}

int fmSetActivatedFabricPartitions(void *handle, struct activated *list)
{
	if (list->version != 0x01000108 || !HAS("restarted"))
		return HAS("restarted") ? -6 : -3;
	for (unsigned i = 0; i < list->count; i++) {
		note("restore", "%u", list->ids[i]);
		fclose(fopen(path_of("active-%u", list->ids[i]), "w"));
	}
	return unlink(path_of("restarted"));
}

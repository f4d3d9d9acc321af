// A mock of libnvidia-ml.so.1, for the real pynvml. All that it says comes from files, which __init__.py describes.
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, NOT_LOADED = 9, TIMEOUT = 10 };
enum { XID_EVENT = 8, RECOVERY_FIELD = 230, LARGEST_PID = 1 << 22 };

typedef unsigned long long u64;
typedef struct { int index, is_heard; } Device;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 used; unsigned instance, compute_instance; } Process;
typedef struct { Device *device; u64 type, data; unsigned instance, compute_instance; } Event;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { uint32_t id, scope; int64_t time, latency; unsigned type, result; u64 value; } Field;

static Device devices[64];

static const char *path_of(int gpu, const char *name) {
  static __thread char path[4096];
  if (gpu < 0) snprintf(path, sizeof path, "%s/%s", getenv("MOCK_NVML"), name);
  else snprintf(path, sizeof path, "%s/%d/%s", getenv("MOCK_NVML"), gpu, name);
  return path;
}

static int read_number(int gpu, const char *name, u64 *number) {
  FILE *file = fopen(path_of(gpu, name), "r");
  int is_read = file && fscanf(file, "%llu", number) == 1;
  if (file) fclose(file);
  return is_read;
}

static void hang_while_wedged(void) {
  while (!access(path_of(-1, "wedged"), F_OK)) usleep(20000);
}

static int get(Device *device, const char *name, u64 *number) {
  hang_while_wedged();
  if (read_number(device->index, "error", number)) return *number;
  return read_number(device->index, name, number) ? SUCCESS : NOT_SUPPORTED;
}

static int get_small(Device *device, const char *name, unsigned *number) {
  u64 wide = 0;
  int result = get(device, name, &wide);
  *number = wide;
  return result;
}

int nvmlInitWithFlags(unsigned flags) {
  u64 count;
  if (!getenv("MOCK_NVML") || !read_number(-1, "count", &count)) return NOT_LOADED;
  hang_while_wedged();
  return SUCCESS;
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  u64 number = 0;
  read_number(-1, "count", &number);
  *count = number;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
  if (index >= 64) return INVALID;
  devices[index].index = index;
  *device = &devices[index];
  return SUCCESS;
}

int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
  snprintf(text, size, "GPU-%dabc", device->index);
  return SUCCESS;
}

int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
  snprintf(text, size, "Mock H100");
  return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(Device *device, Pci *pci) {
  snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%XB:00.0", device->index);
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
  int result = get(device, "memory_total", &memory->total);
  return result ? result : get(device, "memory_used", &memory->used);
}

int nvmlDeviceGetUtilizationRates(Device *device, Utilization *rates) {
  return get_small(device, "utilization", &rates->gpu);
}

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) { return get_small(device, "power", milliwatts); }

int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) {
  return get_small(device, "power_limit", milliwatts);
}

int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *degrees) {
  return get_small(device, "temperature", degrees);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device *device, u64 *reasons) { return get(device, "reasons", reasons); }

int nvmlDeviceGetTotalEccErrors(Device *device, int type, int counter, u64 *errors) {
  return get(device, type == 1 && counter == 0 ? "ecc_errors" : "other_ecc_errors", errors);
}

int nvmlDeviceGetRemappedRows(Device *device, unsigned *corrected, unsigned *not, unsigned *pending, unsigned *failed) {
  return get_small(device, "remapping_failed", failed);
}

int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
  for (Field *field = fields; field < fields + count; field++)
    field->result = field->id == RECOVERY_FIELD ? get(device, "recovery", &field->value) : NOT_SUPPORTED;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
  u64 used;
  int result = get(device, "memory_total", &used);
  DIR *folder = result ? NULL : opendir(path_of(device->index, ""));
  if (!folder) return result;
  unsigned found = 0, pid;
  for (struct dirent *entry; (entry = readdir(folder));) {
    if (sscanf(entry->d_name, "process-%u", &pid) != 1 || (pid <= LARGEST_PID && kill(pid, 0))) continue;
    if (read_number(device->index, entry->d_name, &used) && found++ < *count)
      processes[found - 1] = (Process){pid, used};
  }
  closedir(folder);
  result = found > *count ? INSUFFICIENT_SIZE : SUCCESS;
  *count = found;
  return result;
}

int nvmlEventSetCreate(FILE **events) {
  if (!(*events = fopen(path_of(-1, "xids"), "r"))) return NOT_SUPPORTED;
  fseek(*events, 0, SEEK_END);  // Earlier events are lost.
  return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device *device, u64 types, FILE *events) {
  device->is_heard = types & XID_EVENT;
  return SUCCESS;
}

int nvmlEventSetWait_v2(FILE *events, Event *event, unsigned milliseconds) {
  unsigned gpu, xid;
  clearerr(events);
  while (fscanf(events, "%u %u", &gpu, &xid) == 2) {
    *event = (Event){&devices[gpu], XID_EVENT, xid};
    if (devices[gpu].is_heard) return SUCCESS;
  }
  return TIMEOUT;
}

int nvmlEventSetFree(FILE *events) { return fclose(events); }

/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A VF with NVIDIA's `nvidia/` files. As in that driver, it has a VFIO device and a group node whatever
 * its type, cannot be opened while the type is 0, changes type only by way of 0, and raises no event
 * and no `enable` count. That a VM's vGPU cannot be deleted is a guess, and so is the error number.
 */
#define L40S_4Q 1150

static DEFINE_MUTEX(type_lock);

static int vf_open(struct vfio_device *vfio)
{
	struct vgpu *vgpu = vgpu_of(vfio);

	mutex_lock(&type_lock);
	vgpu->open = vgpu->type;
	mutex_unlock(&type_lock);
	return vgpu->open ? vgpu_open(vfio) : -ENODEV;
}

static void vf_close(struct vfio_device *vfio)
{
	vgpu_of(vfio)->open = false;
}

static const struct vfio_device_ops vf_ops = { VGPU_OPS(physical), .open_device = vf_open, .close_device = vf_close };

static ssize_t current_vgpu_type_show(struct device *dev, struct device_attribute *attribute, char *text)
{
	struct vgpu *vgpu = dev_get_drvdata(dev);

	return sysfs_emit(text, "%u\n", vgpu->type);
}

static ssize_t current_vgpu_type_store(struct device *dev, struct device_attribute *attribute, const char *text,
				       size_t count)
{
	struct vgpu *vgpu = dev_get_drvdata(dev);
	unsigned int type;
	ssize_t result = count;

	if (kstrtouint(text, 10, &type) || (type && type != L40S_4Q))
		return -EINVAL;
	mutex_lock(&type_lock);
	if (!type == !vgpu->type || vgpu->open)
		result = -EPERM;
	else
		vgpu->type = type;
	mutex_unlock(&type_lock);
	return result;
}
static DEVICE_ATTR_RW(current_vgpu_type);

static ssize_t creatable_vgpu_types_show(struct device *dev, struct device_attribute *attribute, char *text)
{
	struct vgpu *vgpu = dev_get_drvdata(dev);
	int length = sysfs_emit(text, "ID    : vGPU Name\n");

	return vgpu->type ? length : length + sysfs_emit_at(text, length, "%-5d : NVIDIA L40S-4Q\n", L40S_4Q);
}
static DEVICE_ATTR_RO(creatable_vgpu_types);

static struct attribute *vf_attributes[] = { &dev_attr_current_vgpu_type.attr, &dev_attr_creatable_vgpu_types.attr, NULL };
static const struct attribute_group vf_files = { .name = "nvidia", .attrs = vf_attributes };

static int vf_probe(struct pci_dev *dev)
{
	return add_vgpu(&dev->dev, &vf_ops, vfio_register_group_dev) ?: sysfs_create_group(&dev->dev.kobj, &vf_files);
}

static void vf_remove(struct pci_dev *dev)
{
	sysfs_remove_group(&dev->dev.kobj, &vf_files);
	remove_vgpu(&dev->dev);
}

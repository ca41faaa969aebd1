// SPDX-License-Identifier: GPL-2.0
/*
 * Stands in for NVIDIA's vGPU host driver, under its names: an mdev parent with two types, which
 * binds through driver_override only. Text written to the parameter `say` goes to the kernel log as
 * the kernel's own, which user space cannot do.
 */
#include <linux/mdev.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/version.h>
#include <linux/vfio.h>

struct gpu {
	struct mdev_parent parent;
	struct mdev_type type[2], *types[2];
};

struct vgpu {
	struct vfio_device vfio;
};

static int say(const char *text, const struct kernel_param *param)
{
	printk(KERN_WARNING "%s\n", text);
	return 0;
}

static const struct kernel_param_ops say_ops = { .set = say };
module_param_cb(say, &say_ops, NULL, 0200);

static const struct vfio_device_ops vgpu_ops = {
	.name = "lab_vgpu",
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)
	.release = vfio_free_device,
#else
	.bind_iommufd = vfio_iommufd_emulated_bind,
	.unbind_iommufd = vfio_iommufd_emulated_unbind,
	.attach_ioas = vfio_iommufd_emulated_attach_ioas,
	.detach_ioas = vfio_iommufd_emulated_detach_ioas,
#endif
};

static int vgpu_probe(struct mdev_device *mdev)
{
	struct vgpu *vgpu = vfio_alloc_device(vgpu, vfio, &mdev->dev, &vgpu_ops);
	int error;

	if (IS_ERR(vgpu))
		return PTR_ERR(vgpu);
	dev_set_drvdata(&mdev->dev, vgpu);
	error = vfio_register_emulated_iommu_dev(&vgpu->vfio);
	if (error)
		vfio_put_device(&vgpu->vfio);
	return error;
}

static void vgpu_remove(struct mdev_device *mdev)
{
	struct vgpu *vgpu = dev_get_drvdata(&mdev->dev);

	vfio_unregister_group_dev(&vgpu->vfio);
	vfio_put_device(&vgpu->vfio);
}

static struct mdev_driver vgpu_driver = {
	.device_api = VFIO_DEVICE_API_PCI_STRING,
	.driver = { .name = "nvidia-vgpu-vfio", .owner = THIS_MODULE },
	.max_instances = 16,
	.probe = vgpu_probe,
	.remove = vgpu_remove,
};

static int gpu_probe(struct pci_dev *dev, const struct pci_device_id *id)
{
	/* Never freed, because a type's kobject can outlive the unbind. */
	struct gpu *gpu = kzalloc(sizeof(*gpu), GFP_KERNEL);

	if (!gpu)
		return -ENOMEM;
	gpu->type[0].sysfs_name = "230";
	gpu->type[0].pretty_name = "GRID T4-1Q";
	gpu->type[1].sysfs_name = "231";
	gpu->type[1].pretty_name = "GRID T4-2Q";
	gpu->types[0] = &gpu->type[0];
	gpu->types[1] = &gpu->type[1];
	pci_set_drvdata(dev, gpu);
	return mdev_register_parent(&gpu->parent, &dev->dev, &vgpu_driver, gpu->types, 2);
}

static void gpu_remove(struct pci_dev *dev)
{
	struct gpu *gpu = pci_get_drvdata(dev);

	mdev_unregister_parent(&gpu->parent);
}

static struct pci_driver gpu_driver = { .name = "nvidia", .probe = gpu_probe, .remove = gpu_remove };

static int __init lab_vgpu_init(void)
{
	return mdev_register_driver(&vgpu_driver) ?: pci_register_driver(&gpu_driver);
}
module_init(lab_vgpu_init);
MODULE_DESCRIPTION("The lab's vGPU host driver");
MODULE_LICENSE("GPL");

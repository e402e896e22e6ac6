//! Whether this machine has an NVIDIA card, found without its driver, which may be what is broken.

use std::path::{Path, PathBuf};

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The cards that Linux shows under `root`. A sandbox may have their device files and no bus.
pub(super) fn count_cards(root: &Path) -> usize {
    let is_card = |device: &PathBuf| {
        let read = |name| std::fs::read_to_string(device.join(name)).unwrap_or_default();
        let is_for_a_guest =
            device.join("driver").read_link().is_ok_and(|driver| driver.ends_with("vfio-pci"));
        // NVIDIA's display controllers, and not their audio functions or its bridges.
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03") && !is_for_a_guest
    };
    let is_card_file = |path: &PathBuf| {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u8>().is_ok())
    };
    let on_bus = entries(&root.join("sys/bus/pci/devices")).filter(is_card).count();
    on_bus.max(entries(&root.join("dev")).filter(is_card_file).count())
}

/// Whether a value of `CUDA_VISIBLE_DEVICES` leaves any of so many cards. CUDA stops at its first wrong entry.
pub(super) fn is_any_visible(cards: usize, visible: Option<&str>) -> bool {
    let first = visible.map_or("0", |list| list.split(',').next().unwrap_or(list).trim());
    let is_identifier = first.starts_with("GPU-") || first.starts_with("MIG-");
    first.parse().map_or(is_identifier && cards > 0, |index: usize| index < cards)
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_nvidia_s_own_cards_count() {
        let root = tempfile::tempdir().unwrap();
        let add = |address: &str, vendor: &str, class: &str, driver: &str| {
            let device = root.path().join("sys/bus/pci/devices").join(address);
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            fs::write(device.join("class"), format!("{class}\n")).unwrap();
            std::os::unix::fs::symlink(format!("../../drivers/{driver}"), device.join("driver")).unwrap();
            count_cards(root.path())
        };
        assert_eq!(add("00:02.0", "0x8086", "0x030000", "i915"), 0);
        assert_eq!(add("01:00.1", "0x10de", "0x040300", "snd_hda_intel"), 0);
        assert_eq!(add("02:00.0", "0x10de", "0x030000", "vfio-pci"), 0);
        fs::create_dir(root.path().join("dev")).unwrap();
        for (name, cards) in [("nvidiactl", 0), ("nvidia-uvm", 0), ("nvidia3", 1)] {
            fs::write(root.path().join("dev").join(name), "").unwrap();
            assert_eq!(count_cards(root.path()), cards);
        }
        assert_eq!(add("01:00.0", "0x10de", "0x030000", "nouveau"), 1);
        assert_eq!(add("03:00.0", "0x10de", "0x030200", "nvidia"), 2);
    }

    #[test]
    fn cards_can_be_hidden_on_purpose() {
        for hiding in ["", "-1", "none", "NoDevFiles", "2", "-1,0"] {
            assert!(!is_any_visible(2, Some(hiding)), "{hiding}");
        }
        for showing in [None, Some("0"), Some("1,7"), Some("GPU-8932f937")] {
            assert!(is_any_visible(2, showing) && !is_any_visible(0, showing), "{showing:?}");
        }
    }
}

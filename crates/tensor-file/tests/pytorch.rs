//! A file that `torch.save` wrote, against safetensors' copy of the same tensors.

use std::path::PathBuf;

use tensor_file::{Error, TensorFile};

fn fixture(name: &str) -> PathBuf {
    test_support::fixture("mistral-bin").join(name)
}

#[test]
fn views_of_every_layout_are_read() {
    let [mut found, mut expected] =
        ["views.bin", "views.safetensors"].map(|name| TensorFile::open(&fixture(name)).unwrap());
    assert_eq!((found.names().len(), expected.names().len()), (6, 6));
    for name in expected.names() {
        assert_eq!(found.read(&name).unwrap(), expected.read(&name).unwrap(), "{name}");
        for index in 0..expected.shape(&name).unwrap().first().copied().unwrap_or(0) {
            let [found, expected] =
                [&mut found, &mut expected].map(|file| file.read_slice(&name, index).unwrap());
            assert_eq!(found, expected, "{name}[{index}]");
        }
    }
}

#[test]
fn every_cut_and_every_changed_byte_is_survived() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), std::fs::read(fixture("views.bin")).unwrap());
    let open = |bytes: &[u8]| {
        std::fs::write(folder.path().join("t.bin"), bytes).unwrap();
        TensorFile::open(&folder.path().join("t.bin"))
    };
    for place in 0..whole.len() - 22 {
        assert!(open(&whole[..place]).is_err(), "cut at {place}");
        let mut changed = whole.clone();
        changed[place] ^= 0x41;
        if let Ok(mut file) = open(&changed) {
            assert!(file.names().iter().all(|name| file.read(name).is_ok()), "byte {place}");
        }
    }

    let (mut changed, start) =
        (whole.clone(), whole.windows(11).position(|word| word == b"OrderedDict").unwrap());
    changed[start..start + 11].copy_from_slice(b"defaultdict");
    let error = open(&changed).unwrap_err();
    assert!(
        matches!(error, Error::Pickled { .. }) && error.to_string().contains("`collections.defaultdict`")
    );
}

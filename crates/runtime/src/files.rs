//! Configuration files, and the folder that holds them.

use std::ffi::OsStr;
use std::path::Path;
use std::{fs, io};

use cni::{Code, Error, Result, json};

use crate::Network;

/// The networks configured in a folder such as `/etc/cni/net.d`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Folder {
    /// One for each usable file, in the bytewise order of the files' names. A kubelet uses the first.
    pub networks: Vec<Network>,
    /// Why each of the other files was passed over.
    pub skipped: Vec<Error>,
}

impl Folder {
    /// Reads the files whose names end in `.conflist`, `.conf` or `.json`. A missing folder has none.
    pub fn read(path: &Path) -> Result<Self> {
        let listing = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut files: Vec<_> = match listing {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other.map_err(|cause| unreadable(&cause).about(path.display()))?,
        };
        files.retain(|file| is_config(file));
        files.sort();

        let mut folder = Self::default();
        for file in files {
            match Network::from_file(&file) {
                Ok(network) => folder.networks.push(network),
                Err(error) => folder.skipped.push(error),
            }
        }
        Ok(folder)
    }
}

impl Network {
    /// Reads a list from a `.conflist` file, or a lone plugin from any other.
    pub fn from_file(path: &Path) -> Result<Self> {
        let convert = if path.extension() == Some("conflist".as_ref()) { Self::from_list } else { Self::from_plugin };
        let read = || convert(&json::parse(&read_as_utf8(path)?)?);
        read().map_err(|error| error.about(path.display()))
    }
}

fn is_config(file: &Path) -> bool {
    // A dangling link stays in, to be reported. Opening a FIFO would block.
    matches!(file.extension().and_then(OsStr::to_str), Some("conflist" | "conf" | "json"))
        && file.metadata().map_or(true, |metadata| metadata.is_file())
}

/// PowerShell saves UTF-16 unless told otherwise.
fn read_as_utf8(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).map_err(|cause| unreadable(&cause))?;
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return Ok(bytes),
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
    let text = String::from_utf16(&units).map_err(|_| Error::new(Code::DECODING, "not valid UTF-16; save it as UTF-8"));
    text.map(String::into_bytes)
}

fn unreadable(cause: &io::Error) -> Error {
    Error::new(Code::IO, format!("cannot be read: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder_of(files: &[(&str, &[u8])]) -> Folder {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            fs::write(folder.path().join(name), content).unwrap();
        }
        Folder::read(folder.path()).unwrap()
    }

    fn names(folder: &Folder) -> Vec<&str> {
        folder.networks.iter().map(|network| network.name.as_str()).collect()
    }

    #[test]
    fn usable_files_come_in_bytewise_order_and_the_others_are_explained() {
        let folder = folder_of(&[
            ("9.conf", br#"{"name": "nine", "type": "ptp"}"#),
            ("10.conflist", br#"{"name": "ten", "plugins": [{"type": "ptp"}]}"#),
            ("Z.json", br#"{"name": "zed", "type": "ptp"}"#),
            ("00.conflist~", br#"{"name": "backup", "plugins": [{"type": "ptp"}]}"#),
            ("01.conflist", br#"{"name": "cut short"#),
            ("02.conf", br#"{"name": "misnamed", "plugins": [{"type": "ptp"}]}"#),
            ("03.conflist", br#"{"name": "empty", "plugins": []}"#),
        ]);
        assert_eq!(names(&folder), ["ten", "nine", "zed"]);
        let [broken, misnamed, empty] = &folder.skipped[..] else { panic!("{:?}", folder.skipped) };
        assert!(broken.msg.contains("01.conflist: not valid JSON"), "{broken}");
        assert!(misnamed.msg.contains("02.conf: this is a list"), "{misnamed}");
        assert!(empty.msg.contains("03.conflist: \"plugins\""), "{empty}");
    }

    #[test]
    fn files_as_windows_saves_them_are_read() {
        let text = "\u{feff}{\r\n\"name\": \"a\",\r\n\"type\": \"ptp\"\r\n}\r\n";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let folder = folder_of(&[("1.conf", text.as_bytes()), ("2.conf", &little), ("3.conf", &big)]);
        assert_eq!(names(&folder), ["a"; 3]);
    }
}

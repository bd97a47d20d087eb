//! Models in the form that Spark's `ALSModel.save` writes.
//!
//! That is a folder with one line of JSON in `metadata/`, and `userFactors/` and `itemFactors/` in
//! Parquet with the columns `id int` and `features array<float>`.

mod export;
mod import;

use std::sync::Arc;

use bytes::Bytes;
use cairnflow_runtime::external;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

pub use import::{ImportOptions, import_spark};

const CLASS: &str = "org.apache.spark.ml.recommendation.ALSModel";
const FOLDERS: [&str; 2] = ["userFactors", "itemFactors"];

/// A folder on any store that the session knows.
struct Folder {
    store: Arc<dyn ObjectStore>,
    path: Path,
}

impl Folder {
    fn open(runtime: &RuntimeEnv, location: &str) -> Result<Self> {
        let url = match location.contains("://") {
            true => ListingTableUrl::parse(location)?,
            // As a URL, so that `*` and `[` in a name are not taken for a pattern.
            false => {
                let url = url::Url::from_directory_path(std::path::absolute(location)?);
                ListingTableUrl::parse(url.map_err(|()| exec_datafusion_err!("'{location}' is not a path"))?)?
            }
        };
        Ok(Self { store: runtime.object_store(&url)?, path: url.prefix().clone() })
    }

    /// The data files of a subfolder, without Spark's `_SUCCESS` and `.crc` files.
    async fn parts(&self, subfolder: &str) -> Result<Vec<Path>> {
        let listing = self.store.list_with_delimiter(Some(&self.path.clone().join(subfolder))).await?;
        let paths = listing.objects.into_iter().map(|object| object.location);
        Ok(paths.filter(|path| path.filename().is_some_and(|name| name.starts_with("part-"))).collect())
    }

    async fn read(&self, path: &Path) -> Result<Bytes> {
        Ok(self.store.get(path).await?.bytes().await?)
    }

    async fn write(&self, subfolder: &str, name: &str, bytes: Bytes) -> Result<()> {
        self.store.put(&self.path.clone().join(subfolder).join(name), bytes.into()).await.map(drop).map_err(external)
    }
}

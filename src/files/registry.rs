//! Connecting to a bucket or a NameNode when a statement first names it.

use std::sync::Arc;

use cairnflow_runtime::external;
use datafusion::common::Result;
use datafusion::execution::object_store::ObjectStoreRegistry;
use object_store::ObjectStore;
use url::Url;

/// Stores that the program has registered itself come first.
#[derive(Debug)]
pub(crate) struct ConnectingRegistry(pub(crate) Arc<dyn ObjectStoreRegistry>);

impl ObjectStoreRegistry for ConnectingRegistry {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_store(url, store)
    }

    fn deregister_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.0.deregister_store(url)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.0.get_store(url).or_else(|_| {
            let store = cairnflow_stores::connect(url).map_err(external)?;
            self.0.register_store(url, store.clone());
            Ok(store)
        })
    }
}

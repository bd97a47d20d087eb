import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider;

/** An active NameNode, a standby and a DataNode on spare loopback ports. Run by hdfs.sh. */
public class MiniHdfs {
  public static void main(String[] args) throws Exception {
    Path home = Path.of(args[0]);
    Configuration conf = new HdfsConfiguration();
    // Short pages, so that the tests read listings of several.
    conf.setInt("dfs.ls.limit", 20);
    // By default, closing a file often sleeps for 400 ms.
    conf.setInt("dfs.client.block.write.locateFollowingBlock.initial.delay.ms", 5);
    conf.setInt("dfs.client.block.write.locateFollowingBlock.retries", 12);
    conf.set(
        "dfs.client.failover.proxy.provider.minidfs-ns",
        ConfiguredFailoverProxyProvider.class.getName());

    MiniDFSCluster cluster =
        new MiniDFSCluster.Builder(conf, new File(args[0], "data"))
            .nnTopology(MiniDFSNNTopology.simpleHATopology())
            .build();
    cluster.transitionToActive(0);
    cluster.waitActive();

    // Open to every user, since WebHDFS callers go by their own login.
    var folder = new org.apache.hadoop.fs.Path("/cairnflow");
    cluster.getFileSystem(0).mkdirs(folder);
    cluster.getFileSystem(0).setPermission(folder, new FsPermission((short) 0777));

    String settings =
        String.format(
            "CAIRNFLOW_TEST_HDFS_URL=webhdfs://127.0.0.1:%d%s%n"
                + "CAIRNFLOW_TEST_HDFS_STANDBY=127.0.0.1:%d%n",
            cluster.getNameNode(0).getHttpAddress().getPort(),
            folder,
            cluster.getNameNode(1).getHttpAddress().getPort());
    Files.move(Files.writeString(home.resolve("settings.new"), settings), home.resolve("settings"));
    Thread.currentThread().join();
  }
}

// Compiling 0: compiles a class in memory on demand, as on_demand.h describes.
// It runs thousands of the JDK compiler's methods, and none of them takes much of the time.
import java.io.OutputStream;
import java.net.URI;
import java.util.*;
import javax.tools.*;

public class Compiling {
    static final String METHOD = """
        static <T extends Comparable<T>> Map<String, List<T>> group%d(List<T> items) {
            Map<String, List<T>> groups = new TreeMap<>();
            items.stream().filter(Objects::nonNull).sorted().forEach(item ->
                groups.computeIfAbsent("key" + item, key -> new ArrayList<>()).add(item));
            return groups;
        }
        """;

    static JavaFileObject file(JavaFileObject.Kind kind, String text) {
        return new SimpleJavaFileObject(URI.create("string:///Groups" + kind.extension), kind) {
            public CharSequence getCharContent(boolean ignoresErrors) { return text; }
            public OutputStream openOutputStream() { return OutputStream.nullOutputStream(); }
        };
    }

    public static void main(String[] arguments) {
        StringBuilder text = new StringBuilder("import java.util.*; class Groups {");
        for (int n = 0; n < 5; n++) text.append(METHOD.formatted(n));
        var sources = List.of(file(JavaFileObject.Kind.SOURCE, text + "}"));
        JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
        var files = new ForwardingJavaFileManager<>(compiler.getStandardFileManager(null, null, null)) {
            public JavaFileObject getJavaFileForOutput(
                    Location location, String name, JavaFileObject.Kind kind, FileObject sibling) {
                return file(kind, "");
            }
        };
        System.out.println("ready");
        for (Scanner input = new Scanner(System.in); input.hasNextLong(); ) {
            long wanted = input.nextLong() * 1_000_000, steps = 0, spent;
            long began = System.nanoTime();
            do {
                if (!compiler.getTask(null, files, null, null, null, sources).call()) System.exit(1);
                steps++;
            } while ((spent = System.nanoTime() - began) < wanted);
            System.out.println(steps + " " + spent);
        }
    }
}
